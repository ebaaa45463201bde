"""The built-in specs. Private: call them through `opweave.lora` and `opweave.quant`."""
