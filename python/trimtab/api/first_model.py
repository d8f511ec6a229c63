"""The model that a script sees before training. The run does not start from this copy."""

from typing import Any

from trimtab import hub
from trimtab.api import loaded_model, peft_settings, trained_model
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig


class FirstModel:
    def __init__(self, loaded: Any) -> None:
        self.base = loaded  # or, once the script has asked for it, the one that was named
        self._is_given = loaded is not None
        self._shown: Any = None
        self._marks: dict[str, Any] = {}

    def show(self, config: SFTConfig) -> Any:
        """With the adapter that the settings describe."""
        if self._shown is not None:
            return self._shown
        if self.base is None:
            if config.random_weights:
                raise InputError("with random_weights, trainer.model exists only after train")
            name, whole = str(config.model_name_or_path), config.lora_modules_to_save or ()
            self.base = trained_model.load_base(name, config.model_revision, vars(config), whole)
        model = self.base
        if config.adapter_name_or_path is None and config.use_peft:
            from peft import get_peft_model

            model = get_peft_model(model, peft_settings.as_lora(config))
        elif config.adapter_name_or_path and not self._is_given:
            folder = hub.open_adapter(config.adapter_name_or_path).folder
            model = trained_model.with_trained_weights(model, folder, False)
        if model is not self.base or not self._is_given:
            self._shown, self._marks = model, self._marks_of(model)
        return model

    def withdraw(self) -> None:
        """Before a run, which would not see what the script has changed in it."""
        if self._shown is None:
            return
        now = self._marks_of(self._shown)
        for name in sorted(now.keys() | self._marks.keys()):
            if now.get(name) != self._marks.get(name):
                raise InputError(
                    f"trainer.model's {name} was changed, but training does not start from that "
                    "copy; load the model and any adapter, change it, and give it as model"
                )
        if loaded_model.has_adapter(self._shown):
            self._shown.unload()
        self._shown = None

    def _marks_of(self, model: Any) -> dict[str, Any]:
        """They survive a wider dtype. A given model's own weights do reach the run."""
        return {
            name: (
                parameter.requires_grad,
                None if self._is_given and not parameter.requires_grad else _sample(parameter.data),
            )
            for name, parameter in model.named_parameters()
        }


def _sample(tensor: Any) -> tuple[Any, ...]:
    values = tensor.flatten()[:: max(1, tensor.numel() // 1021)]
    return (*tensor.shape, values.float().cpu().numpy().tobytes())
