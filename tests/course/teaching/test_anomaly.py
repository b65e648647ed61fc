import warnings

import pytest

from autograd_clinic.teaching import anomaly


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_print_that_warns_as_in_colab_is_not_printed_in_turn(monkeypatch):
    printed = []

    def print_and_warn(text, flush):
        printed.append(text)
        assert len(printed) < 10, "This would never end."
        warnings.warn("utcnow() is deprecated", DeprecationWarning, stacklevel=1)

    monkeypatch.setattr(anomaly, "print", print_and_warn, raising=False)
    with pytest.raises(ZeroDivisionError), anomaly.without_jupyter_calls():
        warnings.warn("Error detected in ExpBackward0", stacklevel=1)
        raise ZeroDivisionError
    assert printed == ["UserWarning: Error detected in ExpBackward0"]
