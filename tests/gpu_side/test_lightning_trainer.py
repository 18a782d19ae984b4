"""What fn sees of a LightningModule's trainer."""

import pytest
import torch
from torch.utils.data import DataLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def test_counters_follow_and_the_rest_of_the_trainer_warns(inline, tmp_path, recwarn):
    import lightning

    class Annealed(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.steps = torch.nn.Parameter(torch.ones(())), 0

        def of_one_sample(self, x):
            progress = self.current_epoch / self.trainer.max_epochs + self.global_step
            return (1 + progress + self.global_rank) * (self.weight * x).square()

        def talkative(self, x):
            self.log_dict({"term": x})
            return self.logger

        def training_step(self, batch, _):
            loss = inline.loss(self.of_one_sample)(batch)
            torch.testing.assert_close(loss, torch.stack([*map(self.of_one_sample, batch)]).mean())
            assert not [each for each in recwarn if "Lightning's trainer" in str(each.message)]
            self.steps += 1
            return loss

        def on_train_end(self):
            with pytest.warns(UserWarning) as caught:
                assert inline.map(self.talkative, [1.0]) == [None]
            logs, logger = (str(each.message) for each in caught)
            assert "self.log('term')" in logs and "`logger` of Lightning's trainer" in logger

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    model = Annealed()
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        default_root_dir=tmp_path,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    ).fit(model, DataLoader(torch.randn(6), 3))
    assert model.steps == 4
