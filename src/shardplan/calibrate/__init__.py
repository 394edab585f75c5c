"""Measuring the machine at hand."""

from shardplan.calibrate.measuring import measure, measure_alone

__all__ = ["measure", "measure_alone"]
