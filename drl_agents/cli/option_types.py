"""The value parsers and flags that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

lazy from drl_envs.checks import check_number

SETTINGS_OPTION: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME=VALUE"}
JOBS_FLAGS = ("-j", "--jobs")


def parse_image_path(text: str) -> Path:
    path = Path(text if Path(text).suffix else f"{text}.png")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .png, .svg or .pdf, not {text!r}")
    return path


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    # Argparse prints this function's name: "invalid integer value".
    def integer(text: str) -> int:
        value = float(text)
        if not value.is_integer() or value < minimum:
            raise argparse.ArgumentTypeError(f"must be an integer >= {minimum}, not {text}")
        return int(value)

    return integer


def make_float_parser(low: float, high: float, ends: str = "[]") -> Callable[[str], float]:
    # Argparse prints this function's name: "invalid number value".
    def number(text: str) -> float:
        value = float(text)
        try:
            return check_number("the value", value, low, high, ends)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return number
