"""Adapts Hugging Face's `Trainer` to the core.

An old transformers is refused here, since the modules of this package import names that it may lack.
"""

import transformers

from isobatch.errors import UsageError
from isobatch.versions import why_too_old

if _too_old := why_too_old("transformers", transformers.__version__):
    raise UsageError(_too_old)
