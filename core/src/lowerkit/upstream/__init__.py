"""Every private name of torch and ExecuTorch that the core uses, so that an upgrade touches only this folder.

There are three modules because their imports differ in cost: `pytorch` needs torch, `runtime` also
needs ExecuTorch's C++ bindings, and `exir` needs its whole compiler.
"""
