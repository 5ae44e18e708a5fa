from kernelyard_midrange import Midrange

from kernelyard.app.testing import AggregationContract


class TestMidrange(AggregationContract):
    implementation = Midrange
