"""Energy by CodeCarbon, offline, as DCASE asks for it."""

import csv
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_COUNTERS = ("intel_rapl", "intel_power_gadget", "windows_emi")


@contextmanager
def metered(table: Path) -> Iterator[dict[str, Any]]:
    """Fills its result on leaving, and adds a row to CodeCarbon's `table`. Nothing is sent."""
    from codecarbon import OfflineEmissionsTracker, OutputMethod

    logging.getLogger("codecarbon").disabled = True
    table.parent.mkdir(parents=True, exist_ok=True)
    tracker = OfflineEmissionsTracker(
        project_name="earmark",
        country_iso_code="CAN",  # As in DCASE's rules. It affects emissions, and not energy.
        output_dir=str(table.parent),
        output_file=table.name,
        allow_multiple_runs=True,
        # These overrule any configuration file that would have it call a server.
        output_methods=[OutputMethod.CSV],
        emissions_endpoint=None,
        electricitymaps_api_token="",  # None would let it take a token under its former name.
    )
    result: dict[str, Any] = {}
    tracker.start()
    try:
        yield result
    finally:
        tracker.stop()
    used = getattr(tracker, "final_emissions_data", None)
    modes = [getattr(part, "_mode", None) for part in getattr(tracker, "_hardware", [])]
    result |= {
        "kwh": used and float(used.energy_consumed),
        "seconds": used and round(used.duration, 1),
        # Memory's share is always an estimate. The processor's is, where it has no counters.
        "cpu_estimated": not any(mode in _COUNTERS for mode in modes),
    }


def earlier_kwh(table: Path) -> float:
    """The energy of the earlier parts of a run, which were stopped. A killed one leaves no row."""
    if not table.exists():
        return 0.0
    with table.open(newline="") as file:
        return sum(float(row["energy_consumed"]) for row in csv.DictReader(file))
