"""All that a plugin relies on. Importing it does not import torch."""

from bkdbench.api import events
from bkdbench.api.data import Dataset, Device, Example, Guarded, Precision, RemoteFile, Row, Verdict, derive_seed
from bkdbench.api.errors import BkdbenchError, InputError, MethodError
from bkdbench.api.hooks import hookimpl
from bkdbench.api.protocols import Attack, Calibrated, Classifier, Context, Defender, Defense, Files, Filter, Guard, HasHiddenStates, HasModule, Inverter, LengthLimited, Objective, Repair, Victim
from bkdbench.api.specs import AttackSpec, Capability, DatasetSpec, DefenseSpec, InverterSpec, ModelName, Options, Preset, Spec, VictimSpec

__all__ = ['Attack', 'AttackSpec', 'BkdbenchError', 'Calibrated', 'Capability', 'Classifier', 'Context', 'Dataset', 'DatasetSpec', 'Defender', 'Defense', 'DefenseSpec', 'Device', 'Example', 'Files', 'Filter', 'Guard', 'Guarded', 'HasHiddenStates', 'HasModule', 'InputError', 'Inverter', 'InverterSpec', 'LengthLimited', 'MethodError', 'ModelName', 'Objective', 'Options', 'Precision', 'Preset', 'RemoteFile', 'Repair', 'Row', 'Spec', 'Verdict', 'Victim', 'VictimSpec', 'derive_seed', 'events', 'hookimpl']
