"""The built-in architectures. A new one is a file here and a line in `FAMILIES`."""

from kdjax.errors import KdjaxError, suggest
from kdjax.models.families.convnext import ConvNeXts
from kdjax.models.families.decoders import Decoders
from kdjax.models.families.encoders import Encoders
from kdjax.models.families.family import Family
from kdjax.models.families.mlp import MLPs
from kdjax.models.families.mobilenet import MobileNets
from kdjax.models.families.resnet import CifarResNets, ImageNetResNets
from kdjax.models.families.vit import VisionTransformers
from kdjax.models.families.wide_resnet import WideResNets

FAMILIES: tuple[Family, ...] = (
    MLPs(),
    ImageNetResNets(),  # before the next, which would take resnet26 for its own
    CifarResNets(),
    WideResNets(),
    MobileNets(),
    ConvNeXts(),
    VisionTransformers(),
    Encoders(),
    Decoders(),
)


def family_of(name: str) -> Family:
    for family in FAMILIES:
        if family.factory(name):
            return family
    examples = [example for family in FAMILIES for example in family.examples]
    raise KdjaxError(f"there is no model {name}; {suggest(name, examples)}")
