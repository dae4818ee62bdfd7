"""The step: schedule, run, sample, commit."""
