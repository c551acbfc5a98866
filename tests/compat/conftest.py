"""Every test here runs TorchRL, or stands beside one that does."""

import pytest

pytest.importorskip("torchrl.data")
