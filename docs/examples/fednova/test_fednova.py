from kernelyard_fednova import FedNova, ReportSteps

from kernelyard.app.testing import StageContract


class TestFedNova(StageContract):
    family = "corrections"
    implementation = FedNova
    client = ReportSteps
