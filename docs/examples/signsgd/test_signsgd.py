from kernelyard_signsgd import SendSigns, Sign

from kernelyard.app.testing import StageContract


class TestSign(StageContract):
    family = "compressions"
    implementation = Sign
    client = SendSigns
