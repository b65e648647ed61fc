"""Lesson 14: runs the learner's script, and judges it. `symptoms.py` gives the faults away."""
