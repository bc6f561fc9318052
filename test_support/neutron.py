"""Looks into what the NXP plugin emits, and runs it on a second implementation."""

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_micro.python.tflite_micro import runtime as micro

import lowerkit
from harness import as_module, inputs_from

NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items()}


def lowered(model, *specs, backends=("nxp",), quantize="int8", verify=False, **options):
    """Return the program, after checking that it is within two steps of the quantized PyTorch model."""
    model, inputs, quantized_models = as_module(model), inputs_from(*specs), []

    def keep_model(quantized):
        quantized_models.append(quantized)
        return 1

    if quantize == "int8":
        quantize = lowerkit.Quantize("int8", metric=keep_model, min_metric=0)
    program = lowerkit.lower(model, inputs, backends, quantize=quantize, calibration=[inputs], verify=verify, **options)
    if quantized_models and not verify:
        got, want = program(*inputs), quantized_models[0](*inputs)
        # The step comes from the result's range alone, since an input's may be far wider and would hide an error.
        step = float(want.max().relu() - want.min().clamp(max=0)) / 255
        torch.testing.assert_close(got, want, rtol=0, atol=2.01 * step)
    return program


def operators(program):
    """Return the names of the operators in each partition."""
    models = map(schema.ModelT.InitFromPackedBuf, program.artifacts.values())
    return [[NAMES[m.operatorCodes[op.opcodeIndex].builtinCode] for op in m.subgraphs[0].operators] for m in models]


def assert_micro_agrees(program, steps=0):
    """Assert that TensorFlow Lite Micro gives what the simulator does, on random input."""
    for model in program.artifacts.values():
        lite = Interpreter(model_content=model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        lite.allocate_tensors()
        second = micro.Interpreter.from_bytes(model, arena_size=1 << 24)
        for index, slot in enumerate(lite.get_input_details()):
            data = np.random.default_rng(index).integers(-128, 128, slot["shape"], dtype=np.int8)
            lite.set_tensor(slot["index"], data)
            second.set_input(data, index)
        lite.invoke()
        second.invoke()
        for index, slot in enumerate(lite.get_output_details()):
            np.testing.assert_allclose(second.get_output(index).astype(int), lite.get_tensor(slot["index"]), atol=steps)
