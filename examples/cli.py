"""A LightningCLI of your own. `teraio fit --config cli.yaml` does the same without this file.

python cli.py fit --config cli.yaml
python cli.py fit --model language_model.CausalLM --data language_model.Text --trainer.strategy teraio
"""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
