PYTHON ?= python3
NVCC ?= nvcc
ICPX ?= icpx
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo demo-adapters test test-slow test-all test-hosts test-hub fuzz-specs lint bench bench-hosts bench-layers bench-engines peers tables timings costs samples build-cuda build-sycl build-xpu sanitize

# pip would compile every file to bytecode on one core, and most are never imported.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j0 -x "/(tests?|testing|models)/" .venv/lib dsl
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

demo-adapters: $(INSTALLED)
	$(BIN)/python examples/many_adapters.py

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal
test: lint
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-all: lint
	$(PYTEST)

test-hub: $(INSTALLED)
	$(BIN)/pytest tests/hub/*.py

# FUZZ="--help" lists the other options.
MINUTES ?= 10
fuzz-specs: $(INSTALLED)
	PYTHONPATH=tests:$$PYTHONPATH $(BIN)/python -m specs --minutes $(MINUTES) $(FUZZ)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/opweave bench all $(if $(wildcard build/peers),--vllm build/peers --sglang build/peers --yoso build/peers/yoso)

# The hosts' needs conflict, so each has an environment. Its Python files go in without the compiled parts.
HOSTS := vllm sglang
VERSION_vllm := 0.36.0
VERSION_sglang := 1.0.1
DOWNLOAD := pip download --no-deps --only-binary :all: --dest build/wheels \
	--python-version 3.12 --platform manylinux_2_34_x86_64 --platform manylinux_2_28_x86_64

build/hosts/%/installed: pyproject.toml tests/hosts/common.txt tests/hosts/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --no-compile --requirement tests/hosts/$*.txt --editable ".[cuda,sycl]"
	$(@D)/bin/$(DOWNLOAD) $*==$(VERSION_$*)
	unzip -q build/wheels/$*-$(VERSION_$*)-*.whl -x '*.so' -d $(@D)/lib/python*/site-packages
	touch $@

test-hosts: $(HOSTS:%=build/hosts/%/installed)
	for host in $(HOSTS); do build/hosts/$$host/bin/pytest tests/hosts || exit; done

bench-hosts: bench-layers bench-engines

bench-layers: $(HOSTS:%=build/hosts/%/installed)
	for host in $(HOSTS); do build/hosts/$$host/bin/python tests/hosts/speed.py || exit; done

# A whole engine needs its host as a user installs it, with the compiled parts and its own torch.
build/engines/%/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install $*==$(VERSION_$*) --editable ".[cuda]"
	touch $@

# ENGINES="--help" lists the options. A host that fails does not keep the other from running.
bench-engines:
	status=0; for host in $(HOSTS); do $(MAKE) build/engines/$$host/installed && \
		PYTHONPATH=tests/hosts build/engines/$$host/bin/python -m engines $(ENGINES) || status=1; done; exit $$status

# vLLM's and SGLang's Triton kernels for LoRA and experts, FlashAttention-3, FlashMLA and YOSO's kernels, without the servers
# and most of their dependencies.
peers: VERSION_vllm := 0.35.0# as in docs/benchmarks.md
peers: $(INSTALLED)
	$(BIN)/$(DOWNLOAD) vllm==$(VERSION_vllm) sglang==$(VERSION_sglang) transformers==4.46.3
	mkdir -p build/peers
	unzip -qoj build/wheels/transformers-4.46.3-*.whl 'transformers/kernels/yoso/*' -d build/peers/yoso
	$(BIN)/pip install pydantic msgspec
	unzip -qo build/wheels/vllm-$(VERSION_vllm)-*.whl 'vllm/lora/ops/triton_ops/*' 'vllm/vllm_flash_attn/_vllm_fa3_C*' 'vllm/_flashmla_C*' \
		vllm/lora/punica_wrapper/punica_gpu.py vllm/lora/layers/utils.py vllm/triton_utils/allocation.py \
		'*/layers/fused_moe/fused_moe.py' '*/layers/fused_moe/configs/*' -d build/peers
	unzip -qo build/wheels/sglang-$(VERSION_sglang)-*.whl 'sglang/kernels/ops/lora/common/*' 'sglang/srt/lora/dense/*' \
		sglang/srt/lora/workspace.py sglang/srt/lora/utils.py 'sglang/srt/lora/moe/*' 'sglang/kernels/ops/lora/moe/*.py' \
		sglang/kernels/numerics.py sglang/kernels/ops/quantization/fp8_utils.py sglang/kernels/ops/moe/ep_moe_kernels.py \
		'*/fused_moe_triton_kernels.py' '*/triton_utils/fused_moe_triton_config.py' '*/moe_runner/triton_utils/configs/*' -d build/peers

# On an H100, after a change to a spec or a schedule.
TUNE := $(BIN)/opweave tune --config examples/llama-3-8b.json --output generated/tuning
tables: $(INSTALLED)
	$(TUNE) --ranks 16,64
	$(TUNE) lora_linear --tokens 1,8,32,128,256 b=transposed ranks=full scales=given
	$(TUNE) lora_linear --ranks 256 b=transposed ranks=given scales=given
	$(TUNE) lora_linear --unfused --tokens 1,8,32 b=transposed ranks=given scales=given
	$(TUNE) lora_linear_int4 --tokens 1,8,32 G=128 W_SCALE=bf16
	$(TUNE) linear_int4 --tokens 1,16,64 G=128 W_SCALE=bf16
	$(TUNE) linear_mxfp4 --tokens 1,16,64
	$(TUNE) linear_int8 --tokens 1,16,64 G=-1 W_SCALE=f32 activations=int8
	$(TUNE) linear_fp8 --tokens 1,16,64 G=-1 W_SCALE=f32 activations=fp8

# On a GPU, after a change to a contraction's kernels. Delete the timings that the change outdates first.
TIMINGS := generated/timings.jsonl
SEED ?= 1
timings: $(INSTALLED)
	$(BIN)/python -m opweave.costing measure $(TIMINGS) --seed $(SEED)
	$(BIN)/python -m opweave.costing measure $(TIMINGS) --seed $(SEED) --experts --seconds 120

costs: $(INSTALLED)
	$(BIN)/python -m opweave.costing fit $(TIMINGS)
	$(BIN)/python -m opweave.costing fit $(TIMINGS) --experts
	$(BIN)/python -m opweave.costing regret $(TIMINGS)
	$(BIN)/python -m opweave.costing regret $(TIMINGS) --experts

samples: $(INSTALLED)
	$(BIN)/opweave gen --samples

# The samples build without opweave.
build-cuda: $(patsubst generated/%.cu,build/%.o,$(wildcard generated/cuda/*.cu))
build-sycl: $(patsubst generated/%.cpp,build/%.o,$(wildcard generated/sycl/*.cpp))

build/cuda/%.o: generated/cuda/%.cu generated/cuda/opweave.h
	@mkdir -p $(@D)
	$(NVCC) -std=c++17 -gencode=arch=compute_90a,code=sm_90a -c $< -o $@

build/sycl/%.o: generated/sycl/%.cpp generated/sycl/opweave.h
	@mkdir -p $(@D)
	$(ICPX) -fsycl -fp-model=precise -Wno-psabi -c $< -o $@

# It needs ocloc and no GPU.
build-xpu: $(INSTALLED)
	$(BIN)/python tests/intel_gpus.py

# Without torch's allocator each tensor is an allocation of its own, so memcheck sees its ends. API errors are
# left out: cuda-bindings probes for driver functions that may not exist, and opweave checks its own calls.
# Each file has a process of its own: one hardware fault fails every later test in its process. With a filter on kernel
# names, racecheck makes cuBLAS fault even in a script without opweave, so the files that reach it get none.
ONLY_OURS := --kernel-name regex='_(group|stream|tiled|chain|sort|scatter|gather|loops|steps|top_k)_[0-9]'
WITH_CUBLAS := lora_linear bodies
SANITIZED := lora_oracles bad_input route examples language configs warpgroups number_formats quant_ops quant_linear \
	attention chains lsh scatter collisions spellings rows fused block_scales steps top_k small_forms moe keyed quant_experts \
	paged_attention plain_attention even_shares transposed column_sums attention_gradients codebooks $(WITH_CUBLAS)
# A graph cannot be captured without the allocator, and in two large products racecheck reports a kernel of cuBLAS.
# The evaluator launches thousands of kernels for a fuzzed recurrence.
UNSANITIZED := graph or captured or sweep or draws_the_examples or 4500 or cuda-1-2048
sanitize: $(SANITIZED:%=racecheck-%) $(SANITIZED:%=memcheck-%)
# The sanitizer's backtraces keep Python's frames alive, and their tensors fill the GPU.
SANITIZER = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no --show-backtrace no --error-exitcode 1 \
	$(if $(filter $*,$(WITH_CUBLAS)),,$(ONLY_OURS))
ITS_TESTS = $(BIN)/python -m pytest -q -m gpu tests/device/test_$*.py -k "not ($(UNSANITIZED))"
memcheck-%: $(INSTALLED)
	$(SANITIZER) --tool memcheck $(ITS_TESTS)
racecheck-%: $(INSTALLED)
	$(SANITIZER) --tool racecheck $(ITS_TESTS)
sanitize-%: memcheck-% racecheck-% ;
