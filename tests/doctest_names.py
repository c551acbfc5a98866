"""A pytest plugin that gives every doctest the public names, torch and TensorDict."""

import pytest
import torch
from tensordict import TensorDict

import tensorreplay


@pytest.fixture(autouse=True, scope="session")
def public_names(doctest_namespace):
    doctest_namespace.update({name: getattr(tensorreplay, name) for name in tensorreplay.__all__})
    doctest_namespace.update(torch=torch, TensorDict=TensorDict)
