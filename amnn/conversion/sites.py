"""This module lists the kinds of product that `convert` knows, and finds where a model has them."""

from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from amnn.conversion.derived import base_named, reclass, set_class
from amnn.conversion.written_attention import MaxVitAttention, WrittenAttention, writes_attention
from amnn.nn.approximate import ApproximateLayer
from amnn.nn.attention import AMProduct, AMProjection, AttentionBlock, known_block
from amnn.nn.layers import AMConv2d, AMLinear
from amnn.nn.other_layers import AMConv1d, AMConvTranspose2d, AMTransposedLinear

# The class that each kind replaces. It goes by name, so that its package need not be imported.
_LAYERS: dict[str, tuple[str, Any]] = {
    "conv": ("torch.nn.modules.conv.Conv2d", AMConv2d),
    "linear": ("torch.nn.modules.linear.Linear", AMLinear),
    "conv1d": ("torch.nn.modules.conv.Conv1d", AMConv1d),
    "conv_transpose": ("torch.nn.modules.conv.ConvTranspose2d", AMConvTranspose2d),
    "hf_conv1d": ("transformers.pytorch_utils.Conv1D", AMTransposedLinear),
}
ATTENTION_KINDS = "attention", "written_attention"
KINDS = (*_LAYERS, *ATTENTION_KINDS)
TOKEN_KINDS = "linear", "hf_conv1d", *ATTENTION_KINDS  # whose rows are a transformer's tokens


class Site(NamedTuple):
    """A layer or, with `child`, a product inside an attention block that gets a submodule of that name."""

    module: nn.Module
    kind: str
    child: str | None = None

    def is_converted(self) -> bool:
        return isinstance(
            self.module if self.child is None else getattr(self.module, self.child, None), ApproximateLayer
        )

    def converted(self) -> Any:
        """Returns the approximate layer, which must exist."""
        return self.module if self.child is None else getattr(self.module, self.child)

    def convert(self) -> ApproximateLayer:
        """Makes it an approximate layer, if it is not one yet. That layer still has to be configured."""
        module: Any = self.module
        if self.child is None:
            name, new = _LAYERS[self.kind]
            if not self.is_converted() and not is_parametrized(module):
                vars(module)["_float_class"] = type(module)
            reclass(module, base_named(module, name) or type(module), new)
            return module
        if not hasattr(module, self.child):
            is_product = self.kind in ATTENTION_KINDS
            layer = AMProduct(self.child.endswith("mix")) if is_product else AMProjection(module.embed_dim)
            layer.may_be_unused = self.kind == "written_attention"
            module.add_module(self.child, layer.train(module.training))
        if self.kind == "written_attention":
            reclass(module, type_before_parametrizations(module), WrittenAttention)
        elif base_named(module, MaxVitAttention.REPLACES):
            reclass(module, type_before_parametrizations(module), MaxVitAttention)
        return self.converted()

    def can_revert(self) -> bool:
        """Returns whether `revert` knows what it was before."""
        return self.child is not None or "_float_class" in vars(self.module)

    def revert(self) -> None:
        """Makes it exact again."""
        layer = self.converted()
        layer.multiplier.users.discard(layer)
        if self.child is not None:
            delattr(self.module, self.child)
            return
        for name in ("multiplier", "activation_range", "weight_range", "equalizer", "correction", "_estimator"):
            layer._modules.pop(name, None)
        set_class(layer, vars(layer).pop("_float_class"))


def sites_of(model: nn.Module) -> dict[Site, list[str]]:
    """Returns each site with all its names. What lies inside an attention block also answers to the block's name."""
    sites: dict[Site, list[str]] = {}
    blocks = set()
    for name, module in model.named_modules(remove_duplicate=False):
        parent = name.rpartition(".")[0]
        children = {}
        for kind, (base, _) in _LAYERS.items():
            if base_named(module, base):
                sites.setdefault(Site(module, kind), []).extend([name, parent] if parent in blocks else [name])
        block = known_block(module)
        if block:
            blocks.add(name)
            children = {"linear": block[1].PROJECTIONS, "attention": AttentionBlock.PRODUCTS}
        elif base_named(module, MaxVitAttention.REPLACES):
            blocks.add(name)
            children = {"attention": MaxVitAttention.PRODUCTS}
        elif writes_attention(module):
            children = {"written_attention": WrittenAttention.PRODUCTS}
        for kind, child in ((kind, child) for kind, child_names in children.items() for child in child_names):
            sites.setdefault(Site(module, kind, child), []).extend([f"{name}.{child}".lstrip("."), name])
    return sites
