# Each kernels/**/NAME.cu becomes the symbol vea_fatbin_NAME. Paths are relative to the build folder.

NVCC_FLAGS := -fatbin -std=c++17 -O3 -lineinfo -Werror all-warnings -Xptxas -v -Xfatbin -compress-all
HOPPER_ONLY := -gencode=arch=compute_90a,code=sm_90a
EVERY_GPU := -gencode=arch=compute_89,code=sm_89 $(HOPPER_ONLY) -gencode=arch=compute_100,code=sm_100 \
	-gencode=arch=compute_120,code=sm_120
# For kernels with no instruction newer than sm_80's. The driver compiles the PTX for GPUs that are not listed.
ANY_GPU := -gencode=arch=compute_80,code=[sm_80,compute_80] $(HOPPER_ONLY)
targets = $(if $(filter kernels/sm90/% kernels/quantize/flow.cu,$(1)),$(HOPPER_ONLY),$\
	$(if $(filter kernels/copy.cu kernels/exact.cu kernels/recipe/%,$(1)),$(ANY_GPU),$(EVERY_GPU)))
# The recipes share their rounding code with C, so nothing in it may be fused.
unfused = $(if $(filter kernels/recipe/%,$(1)),--fmad=false)

# $(1): the source. $(2): its name. ptxas's report of registers and spills stays in kernels/NAME.log.
define kernel_rules
fatbins: kernels/$(2).c
kernels/$(2).fatbin: $(ROOT)/$(1) $(ROOT)/kernels/rules.mk $(CUDA)/bin/nvcc
	@echo "vea: compiling $(1)" >&2
	@mkdir -p kernels
	@$(CUDA)/bin/nvcc $(NVCC_FLAGS) $(call targets,$(1)) $(call unfused,$(1)) \
		-I $(ROOT)/kernels -MMD -MP -MF kernels/$(2).d -o $$@ $$< >kernels/$(2).log 2>&1 \
		|| { cat kernels/$(2).log >&2; exit 1; }
-include kernels/$(2).d
endef
$(foreach source,$(KERNELS),$(eval $(call kernel_rules,$(source),$(basename $(notdir $(source))))))

kernels/%.c: kernels/%.fatbin
	@printf '#include "embed.h"\nVEA_EMBED(vea_fatbin_$*, "$<");\n' >$@

.DELETE_ON_ERROR:

# An earlier build's list of dependencies may name a source that has moved.
$(ROOT)/kernels/%.cu: ;
