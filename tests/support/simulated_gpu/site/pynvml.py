"""Stands in for the library of NVIDIA's driver, and lists the simulated cards. All of them are idle."""

from types import SimpleNamespace

from support.simulated_gpu import cards


class NVMLError(Exception):
    pass


class NVMLError_LibRmVersionMismatch(NVMLError):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(cards.on_bus())


def nvmlDeviceGetHandleByIndex(index):
    return cards.on_bus()[index]


def nvmlDeviceGetHandleByUUID(uuid):
    return next(card for card in cards.on_bus() if card.uuid == uuid)


def nvmlDeviceGetUUID(card):
    return card.uuid


def nvmlDeviceGetMaxMigDeviceCount(card):
    return 0


def nvmlDeviceGetMemoryInfo(card):
    return SimpleNamespace(used=2**20)


def nvmlDeviceGetUtilizationRates(card):
    return SimpleNamespace(gpu=0)


def nvmlDeviceGetComputeRunningProcesses(card):
    return []


def nvmlSystemGetDriverVersion():
    return "470.0"
