from lightning.pytorch.cli import LightningCLI
from regression.parts import Data, Model

if __name__ == "__main__":
    LightningCLI(Model, Data)
