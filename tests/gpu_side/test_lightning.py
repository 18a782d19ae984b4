"""A LightningModule that calls a fleet fits, saves a checkpoint and resumes as the plain loop."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.fixture
def lightning():
    """It takes seconds to import, which a run without these tests should not pay."""
    import lightning

    return lightning


def test_fit_checkpoint_and_resume(lightning, local, tmp_path):
    class Regression(lightning.LightningModule):
        def __init__(self, width, fleet=None):
            super().__init__()
            self.save_hyperparameters(ignore="fleet")
            self.body, self.head = nn.Linear(3, width), nn.Linear(width, 1)
            self.criterion = fleet and fleet.loss(self.of_one_sample)

        def of_one_sample(self, hidden, target):
            return (self.head(hidden.cumsum(0).tanh()) - target).square().sum()

        def training_step(self, batch, _):
            hidden, targets = self.body(batch[0]), batch[1]
            if self.criterion is None:
                loss = torch.stack(list(map(self.of_one_sample, hidden, targets))).mean()
            else:
                loss = self.criterion(hidden, targets)
            self.log("loss", loss)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    loader = DataLoader(TensorDataset(torch.randn(12, 3), torch.randn(12, 1)), 4)

    def fit(model, epochs, resume=None):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, default_root_dir=tmp_path, **quiet
        )
        trainer.fit(model, loader, loader, ckpt_path=resume)
        return trainer.checkpoint_callback.best_model_path

    plain, first, resumed = Regression(4), Regression(4, local), Regression(4, local)
    first.load_state_dict(plain.state_dict())
    fit(plain, 4)
    halfway = fit(first, 2)
    loaded = Regression.load_from_checkpoint(fit(resumed, 4, halfway), fleet=local)
    assert_close([resumed.state_dict(), loaded.state_dict()], [plain.state_dict()] * 2)
