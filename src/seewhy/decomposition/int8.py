"""A convolution or linear layer in integer arithmetic."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from seewhy.decomposition import onednn
from seewhy.decomposition.geometry import Geometry
from seewhy.nn.torch_internals import is_eager_cpu_call, is_tracing

MAX_INPUT = 255
# Adding this rounds a float32 to an integer, and leaves that integer in its lowest byte.
_ROUNDING_OFFSET = 1.5 * 2**23
# With fewer input channels, ONNX Runtime gathers patches more slowly than it computes a float convolution.
_MIN_ONNX_CHANNELS = 16


class Int8(nn.Module):
    """Computes `conv(round(x * gain + zero).clamp(0, 255), weight) * scale + bias`.

    The sums are integers, so oneDNN, ONNX Runtime and the float32 fallback give identical outputs. The gradient is
    the straight-through estimator.
    """

    weight: Tensor
    gain: Tensor
    zero: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, geometry: Geometry, *, signed: bool) -> None:
        super().__init__()
        if not self.is_supported(geometry):
            raise ValueError(f"int8 needs groups=1 and symmetric zero padding, not {geometry}")
        self.geometry, self.signed = geometry, signed
        self.register_buffer("weight", torch.zeros(geometry.weight_shape, dtype=torch.int8))
        self.register_buffer("gain", torch.ones(geometry.in_channels))
        self.register_buffer("zero", torch.zeros(geometry.in_channels))  # the zero point; 0 unless `signed`
        self.register_buffer("scale", torch.ones(geometry.out_channels))
        self.register_buffer("bias", torch.zeros(geometry.out_channels))

    @staticmethod
    def is_supported(geometry: Geometry) -> bool:
        return geometry.groups == 1 and geometry.padding is not None and geometry.padding_mode == "zeros"

    def extra_repr(self) -> str:
        return f"{self.geometry}, signed={self.signed}"

    def forward(self, x: Tensor) -> Tensor:
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        return _StraightThrough.apply(x, self) if needs_gradient else self._compute_output(x)

    def _compute_output(self, x: Tensor) -> Tensor:
        is_linear = self.geometry.is_linear
        scaled = (x if is_linear else x.permute(0, 2, 3, 1)).float() * self.gain  # the backends take NHWC
        if self.signed:
            scaled += self.zero
        # The ONNX flag is process-wide, and `is_tracing` limits it to the exporting thread.
        is_exporting = torch.onnx.is_in_onnx_export() and is_tracing()
        if is_exporting and (is_linear or self.geometry.in_channels >= _MIN_ONNX_CHANNELS):
            output = self._run_onnx(scaled)
        elif is_eager_cpu_call(x) and x.numel() and torch.backends.mkldnn.enabled and onednn.is_available():
            output = self._run_onednn(scaled)
        else:
            output = self._run_float(scaled)
        return (output if is_linear else output.permute(0, 3, 1, 2)).to(x.dtype)

    def _pad_with_zero_point(self, quantized: Tensor) -> Tensor:
        pad_widths = (0, 0, *self.geometry.pad_widths)
        if not any(pad_widths):
            return quantized
        if not self.signed:
            return F.pad(quantized, pad_widths)
        border = F.pad(quantized.new_zeros(*quantized.shape[1:3], 1), pad_widths, value=1)
        return F.pad(quantized, pad_widths) + border * self.zero.to(quantized.dtype)

    def _run_float(self, scaled: Tensor) -> Tensor:
        geometry, weight, quantized = self.geometry, self.weight.float(), scaled.clamp(0, MAX_INPUT).round()
        with torch.autocast(scaled.device.type, enabled=False):
            if geometry.is_linear:
                sums = F.linear(quantized, weight.flatten(1))
            else:
                padded = self._pad_with_zero_point(quantized).permute(0, 3, 1, 2)
                sums = F.conv2d(padded, weight, None, geometry.stride, 0, geometry.dilation)
                sums = sums.permute(0, 2, 3, 1)
        return sums * self.scale + self.bias

    def _run_onednn(self, scaled: Tensor) -> Tensor:
        geometry, padding = self.geometry, self.geometry.padding
        quantized = scaled.clamp_(0, MAX_INPUT).add_(_ROUNDING_OFFSET).view(torch.int32)
        quantized = quantized.to(torch.uint8, memory_format=torch.contiguous_format)
        if geometry.is_linear:
            quantized = quantized.reshape(1, -1, 1, geometry.in_channels)
        elif self.signed:  # oneDNN's own zero point would cost a pass over the weights in every call
            quantized, padding = self._pad_with_zero_point(quantized), (0, 0)
        options = geometry.stride, padding, geometry.dilation
        output = onednn.convolve_int8(self, quantized.permute(0, 3, 1, 2), *options).permute(0, 2, 3, 1)
        return output.reshape(*scaled.shape[:-1], -1) if geometry.is_linear else output

    def _run_onnx(self, scaled: Tensor) -> Tensor:
        """Use im2col and MatMulInteger: ConvInteger is slower than float32, and QLinearConv rounds its output."""
        geometry, emit_node = self.geometry, torch.onnx.ops.symbolic
        scale, zero_point = scaled.new_ones(()), scaled.new_zeros((), dtype=torch.uint8)
        rows = emit_node("QuantizeLinear", (scaled, scale, zero_point), dtype=torch.uint8, shape=scaled.shape)
        if geometry.kernel_area > 1 or geometry.stride != (1, 1) or any(geometry.pad_widths):
            height, width = geometry.compute_output_size(rows.shape[1:3])
            padded = self._pad_with_zero_point(rows)
            y, x = geometry.compute_tap_indices(torch.arange(height * width, device=rows.device), width)
            rows = padded.flatten(1, 2).index_select(1, (y * padded.shape[2] + x).flatten())
            rows = rows.reshape(-1, height, width, geometry.fan_in)
        columns = self.weight.permute(2, 3, 1, 0).flatten(0, 2)
        output_shape = (*rows.shape[:-1], geometry.out_channels)
        sums = emit_node("MatMulInteger", (rows, columns), dtype=torch.int32, shape=output_shape)
        return sums.float() * self.scale + self.bias


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, layer: Int8) -> Tensor:
        return layer._compute_output(x.detach()).detach()  # not a view, so an in-place ReLU may follow

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Int8], output: Tensor) -> None:
        ctx.input_shape, ctx.layer = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, geometry, weight = ctx.layer, ctx.layer.geometry, ctx.layer.weight.to(gradient.dtype)
        if geometry.is_linear:
            return (gradient * layer.scale).to(weight) @ weight.flatten(1) * layer.gain, None
        gradient = (gradient * layer.scale[:, None, None]).to(weight)
        options = geometry.stride, geometry.padding, geometry.dilation
        return conv2d_input(ctx.input_shape, weight, gradient, *options) * layer.gain[:, None, None], None
