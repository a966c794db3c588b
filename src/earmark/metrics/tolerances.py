"""Every number that a metric depends on. The command's options are made from these fields."""

from typing import Literal

from pydantic import Field

from earmark.settings import Settings


class Tolerances(Settings):
    segment: float = Field(1.0, ge=1e-3, le=1e8, description="Segment length in seconds.")
    collar: float = Field(0.2, ge=0, le=1e8, description="Collar of event_ metrics, in seconds.")
    offset_collar: float | None = Field(
        None, ge=0, le=1e8, description="Their collar for offsets, if it differs."
    )
    offset_ratio: float = Field(
        0.2, ge=0, le=1e3, description="An offset may also be out by this share of the event."
    )
    onset_collar: float = Field(0.5, ge=0, le=1e8, description="Collar of onset_ metrics.")
    matching: Literal["optimal", "greedy"] = Field(
        "optimal", description="How events are paired at one threshold."
    )
    dtc: float | None = Field(
        None, gt=0, le=1, description="Share of a detection that references must cover."
    )
    gtc: float | None = Field(
        None, gt=0, le=1, description="Share of a reference that detections must cover."
    )
    cttc: float = Field(0.3, gt=0, le=1, description="Share that makes a cross-trigger.")
    alpha_ct: float | None = Field(None, ge=0, description="Cost of cross-triggers in PSDS.")
    alpha_st: float = Field(1.0, ge=0, description="Cost of deviation across classes in PSDS.")
    max_rate: float = Field(
        100.0, gt=0, le=1e9, description="False alarms an hour that PSDS spans."
    )
    max_fpr: float = Field(0.1, gt=0, le=1, description="False-positive rate that mpauc spans.")
    psds_needs_events: bool = Field(
        False, description="Leave recordings without events out of PSDS, as DCASE 2024 did."
    )
