"""Names of the selectable options. Only the standard library is imported, to keep CLI start-up fast."""

from typing import Literal

RecipeName = Literal["paper", "fast", "full"]
DevicePreference = Literal["auto", "cpu", "cuda"]
Projection = Literal["foreground", "background"]
SelectionMethod = Literal["default", "stdr", "stdr-alpha", "stdr-beta"]
Unit = Literal["slice", "case"]
Reason = Literal["source-like", "target-specific"]
Adaptation = Literal["default", "paper"]
LabelFreeMethod = Literal["default", "heal", "batch-norm", "tent"]
HealStep = Literal["entropy", "nig", "selection", "fusion"]
FlagCode = Literal["new-scanner", "new-protocol", "unusual-image", "empty", "unstable", "implausible-volume"]

GENERATOR_STEPS: frozenset[HealStep] = frozenset({"selection", "fusion"})

DEFAULT_TOLERANCE_MM = 2.0  # of surface Dice and added path length
