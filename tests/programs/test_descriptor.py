"""The compiled descriptor is that of formats.proto, and stays out of other libraries' way."""

import hashlib
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool

from fluidc.fluid_api.programs import descriptor
from fluidc.fluid_api.programs.messages import new_message

SOURCE = Path(__file__).parents[2] / "fluidc" / "fluid_api" / "programs" / "formats.proto"


def test_the_descriptor_is_up_to_date():
    digest = hashlib.sha256(SOURCE.read_text().encode()).hexdigest()
    assert digest == descriptor.SOURCE_SHA256, "run tools/generate_descriptor.py"


def test_messages_are_not_in_the_shared_pool():
    message = new_message("TensorDesc", data_type=5, dims=[2, 3])
    assert message.SerializeToString() == bytes([8, 5, 16, 2, 16, 3])
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName(message.DESCRIPTOR.full_name)
