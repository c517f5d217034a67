"""`torch.compile(model, backend="fluidc")`. See docs/compile.md.

capture   Dynamo's graph as a pure one, for the sizes of a call
periods   where its operations repeat
rolling   those stretches as loops
entry     what Dynamo calls, and what `report` says about it
"""
