"""Describes the simulated machine's cards, which every process reads from one environment variable."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "SIMULATED_GPUS"


@dataclass(frozen=True)
class Card:
    name: str = "Simulated GPU"
    total_bytes: int = 8 * 2**30
    capability: tuple[int, int] = (9, 0)
    uuid: str = "GPU-a"
    has_working_driver: bool = True


def environment(*cards):
    """Return the variables that give a new process these cards, which are in the order of the bus."""
    folder = Path(__file__).parent
    path = [str(folder / "site"), str(folder.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {VARIABLE: json.dumps([asdict(card) for card in cards]), "PYTHONPATH": os.pathsep.join(path)}


def on_bus():
    """Return the cards as NVML and nvidia-smi list them."""
    return [Card(**fields) for fields in json.loads(os.environ[VARIABLE])]


def visible():
    """Return the cards as CUDA numbers them, which by default is with the fastest first."""
    cards = on_bus()
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        cards.sort(key=lambda card: card.capability, reverse=True)
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return cards
    by_name = {str(index): card for index, card in enumerate(cards)} | {card.uuid: card for card in cards}
    return [by_name[name] for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name in by_name]
