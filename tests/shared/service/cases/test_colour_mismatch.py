from shared.learning.config.channels import COLOUR_CHANNELS
from shared.release.manifest import Acquisition
from shared.service.cases.acquisitions import describe_channel_mismatch


def test_colour_images_and_volumes_never_match():
    colour, volume = Acquisition(plane="axial", channel_names=COLOUR_CHANNELS), Acquisition(plane="axial")
    assert describe_channel_mismatch(colour, colour) is None
    assert "the model reads volumes" in describe_channel_mismatch(colour, volume)
    assert "the model reads 2D colour images" in describe_channel_mismatch(volume, colour)
