"""Turns a PyTorch function into the text of a program, by calling it on stand-ins for its tensors.

An eager call traces again unless fingerprint.py can prove that nothing changed, and every number is a
run-time operand. So a changed global or closure never meets a stale kernel, and seldom needs a new one.
Under torch.compile, Dynamo guards on whatever the function reads; see compiled.py.
"""
