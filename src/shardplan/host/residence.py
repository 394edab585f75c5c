"""Whether a model of this process has a memory limit on CPU. What a forecast does not count is then kept small."""

is_tight = False
