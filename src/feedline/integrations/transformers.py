"""The transformers Trainer on either loader. It resumes from the loader's state instead of skipping batches."""

from pathlib import Path
from typing import Any

from feedline.errors import StateError
from feedline.extras import require
from feedline.integrations.loaders import is_loader

transformers = require("transformers", "transformers")

from feedline.integrations.accelerate import PreparedLoader, require_sharding  # noqa: E402

_STEPS_FILE = "feedline_steps_in_epoch.txt"


class Trainer(transformers.Trainer):  # type: ignore[misc,name-defined]
    """Takes a loader as `train_dataset`. For another trainer, derive from both: `class Mine(Trainer, Other)`.

    >>> Trainer(model, args, train_dataset=loader).train(resume_from_checkpoint=True)
    """

    def __init__(self, *arguments: Any, check_sharding: bool = True, **options: Any) -> None:
        self._checks_sharding = check_sharding
        self._prepared: PreparedLoader | None = None
        self._checkpoint: str | None = None  # until the generators are restored from it
        super().__init__(*arguments, **options)

    def get_train_dataloader(self) -> Any:
        self._prepared = None
        if not is_loader(self.train_dataset):
            return super().get_train_dataloader()
        one_rank = self._train_batch_size * self.args.gradient_accumulation_steps
        if self._checks_sharding and self.get_total_train_batch_size(self.args) > one_rank:
            require_sharding(self.train_dataset)
        self._prepared = PreparedLoader(self.train_dataset, self.accelerator)
        return self._prepared

    def _get_dataloader(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if is_loader(dataset):
            raise TypeError("Only train_dataset may be a loader. To evaluate or predict, give the Trainer a dataset.")
        return super()._get_dataloader(dataset, *arguments, **options)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        self._checkpoint = folder = resume_from_checkpoint
        if self._prepared and folder and not self.args.ignore_data_skip:
            self._prepared.load(folder)
            # The Trainer finds its place in the epoch by dividing, and would end it early or late.
            if (then := Path(folder, _STEPS_FILE).read_text()) != (now := self._steps_in_epoch()):
                raise StateError(
                    f"An epoch had {then} optimizer steps and now has {now}. Keep the product of the batch size, the "
                    "world size and gradient_accumulation_steps, or start the data anew with ignore_data_skip=True."
                )
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not self._prepared:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._load_rng_state(self._checkpoint)  # before the first batches are read, since reading may draw
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(self._checkpoint if self._prepared else checkpoint)
        self._checkpoint = None

    def _save_rng_state(self, output_dir: str) -> None:
        """The one step of a checkpoint that every rank takes, and that is given the folder."""
        super()._save_rng_state(output_dir)
        if self._prepared:
            self._prepared.save(output_dir)
            if self.args.should_save:
                Path(output_dir, _STEPS_FILE).write_text(self._steps_in_epoch())

    def _steps_in_epoch(self) -> str:
        if not transformers.trainer_utils.has_length(self._prepared):
            return "an unknown number of"
        return str(-(-len(self._prepared or ()) // self.args.gradient_accumulation_steps))
