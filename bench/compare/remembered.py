"""The settings that searches found, kept between runs."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from sides import PYTORCH, Settings, Side

SCHEMA_VERSION = 1


class Remembered:
    """An entry holds while the hardware, the work, the choices and PyTorch's version stay."""

    def __init__(self, path: Path, hardware: list[str], torch_version: str) -> None:
        self.path = path
        self.hardware = hardware
        self.torch_version = torch_version
        self.entries = self.read() if path.exists() else {}
        self.write()  # Refuses a bad path before the wait.

    def read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.path.read_text(encoding="utf-8"))
            if stored["schema_version"] == SCHEMA_VERSION:
                return {
                    name: {"settings": dict(entry["settings"]), "found_for": entry["found_for"]}
                    for name, entry in stored["best"].items()
                }
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise ValueError(f"{self.path} holds no settings of this version; remove it to search anew")

    def write(self) -> None:
        text = json.dumps({"schema_version": SCHEMA_VERSION, "best": self.entries}, indent=1)
        draft = self.path.with_name(f"{self.path.name}.{os.getpid()}")
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(self.path)

    def conditions(self, side: Side) -> str:
        work = dataclasses.replace(side.work, steps=0)
        version = self.torch_version if side.program == PYTORCH else ""
        return json.dumps([self.hardware, version, vars(work), side.fixed, side.axes])

    def get(self, side: Side) -> Settings | None:
        entry = self.entries.get(side.name)
        return entry["settings"] if entry and entry["found_for"] == self.conditions(side) else None

    def put(self, side: Side, settings: Settings) -> None:
        self.entries[side.name] = {"settings": dict(settings), "found_for": self.conditions(side)}
        self.write()

    def forget(self, side: Side) -> None:
        self.entries.pop(side.name, None)
