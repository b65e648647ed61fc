"""Lesson 14: runs the learner's script, and judges it. These files give the faults away."""
