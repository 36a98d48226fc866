import torch

from seewhy.nn.call_tree import trace_calls


def test_trace_calls_gives_serial_results_on_threads(build_model, map_concurrently):
    model = build_model("timm_resnet").train()
    inputs = [torch.zeros(1, 3, size, size) for size in (32, 48, 64)]

    def list_calls(x):
        calls = trace_calls(model, x).iter_calls()
        return [(call.path, call.input, call.output, call.is_unique, len(call.branch_ends)) for call in calls]

    expected = list(map(list_calls, inputs))
    assert ("layer1.0", (1, 64, 8, 8), (1, 8, 8, 8), True, 1) in expected[0]
    assert map_concurrently(list_calls, inputs, model.layer2) == expected
    assert all(module.training for module in model.modules())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
