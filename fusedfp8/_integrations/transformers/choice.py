"""Which layers of a model that is about to load become FP8."""

from typing import Any

from ..._checkpoints.stored import Contents, tied_weights
from ..._convert.selection import Rules, can_untie, matches, select
from ..._modules.freezable import Freezable
from ..._transformers_layers.fp4_experts import FP4Experts

Verdicts = dict[str, type[Freezable] | str]  # for each layer its class, or the reason to leave it
STORED_AS_FLOATS = "it is stored as floats"


def _layer_of(weight: str) -> str:
    return weight.rpartition(".")[0]


class Choice:
    def __init__(self, model: Any, contents: Contents, rules: Rules) -> None:
        self.model, self.contents, self.rules = model, contents, rules
        self.tied_heads: dict[str, type[Freezable]] = {}  # left for now, to be cast once they have their weight

    def of_floats(self) -> Verdicts:
        verdicts = self._by_the_rules()
        return self._keeping_ties(verdicts, set(filter(self.rules.includes, verdicts)))

    def of_fp8(self, classes: dict[str, Any]) -> Verdicts:
        """Those that are stored in FP8, and of the others those that the caller or the checkpoint asks for."""
        assert self.contents.scheme
        listed = {_layer_of(self.contents.names.with_own_prefix(name)) for name in self.contents.scheme.cast_on_load}
        stored = self._as_stored(classes, may_have_none=bool(listed))
        floats: Verdicts = {path: verdict for path, verdict in stored.items() if verdict == STORED_AS_FLOATS}
        included = set(filter(self.rules.includes, floats))
        if self.rules.include:
            floats |= {path: verdict for path, verdict in self._by_the_rules().items() if path in included}
        floats |= {path: self.rules.why_skipped(path) or classes[path] for path in listed & floats.keys()}
        return stored | self._keeping_ties(floats, included | listed)

    def _by_the_rules(self) -> Verdicts:
        layers = select(self.model, True, self.rules)
        verdicts = {name: layer.verdict for layer in layers for name in layer.names}
        # A layer that the checkpoint lacks is a new one, to be trained.
        present = set(map(_layer_of, self.contents.present.union(*tied_weights(self.model))))
        for layer in layers if self.contents.present else ():
            if isinstance(layer.verdict, type) and present.isdisjoint(layer.names):
                verdicts |= dict.fromkeys(layer.names, "it is not in the checkpoint")
        return verdicts

    def _keeping_ties(self, verdicts: Verdicts, asked_for: set[str]) -> Verdicts:
        for group in tied_weights(self.model):
            paths = list(map(_layer_of, group))
            stays = next((path for path in paths if not isinstance(verdicts.get(path), type)), None)
            for path in paths if stays else ():
                if isinstance(verdict := verdicts.get(path), type):
                    verdicts[path] = f"its weight is tied to {stays}'s, which stays float"
                    if path in asked_for and can_untie(self.model, path):
                        self.tied_heads[path] = verdict
        return verdicts

    def _as_stored(self, classes: dict[str, Any], may_have_none: bool) -> Verdicts:
        model, contents = self.model, self.contents
        names = {name for name, weight in contents.weights.items() if weight.is_scaled} | contents.kept_scales.keys()
        if not names and not may_have_none:
            raise ValueError(
                "the checkpoint has a quantization_config but no FP8 weight: its files may be from two saves"
            )
        for group in tied_weights(model):
            for name in group - contents.present if group & names else ():
                if not isinstance(classes[_layer_of(name)], type):
                    raise ValueError(f"the checkpoint lacks {name}, which cannot share the FP8 {min(group & names)}")
                names.add(name)
        in_fp8 = {model.get_submodule(path) for path in set(map(_layer_of, names)) & classes.keys()}
        verdicts = {}
        for path, cls in classes.items():
            is_fp8 = model.get_submodule(path) in in_fp8
            if is_fp8 and (pattern := next((each for each in self.rules.skip if matches(path, each)), None)):
                raise ValueError(f"skip cannot leave {path}, which matches {pattern!r}: it is stored in FP8")
            if cls:
                verdicts[path] = cls if is_fp8 or isinstance(cls, str) else STORED_AS_FLOATS
        return verdicts | {_layer_of(name): FP4Experts for name, weight in contents.weights.items() if weight.is_fp4}
