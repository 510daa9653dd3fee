"""Knowledge distillation for JAX.

The public names are listed in `__init__.pyi` and imported on first use, so that `--help` and config
errors do not wait for JAX.
"""

import lazy_loader

from kdjax import timeouts

timeouts.cap_hub_timeouts()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
