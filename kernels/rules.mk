# Each kernels/**/NAME.cu becomes the symbol vea_fatbin_NAME, with code for those of $(GPUS) that can run it.
# Paths are relative to the build folder.

HOPPER_ONLY := kernels/sm90/% kernels/guard/% kernels/quantize/fused.cu kernels/quantize/sample.cu
# These have no instruction newer than sm_80's, and the driver compiles their PTX for later GPUs.
ANY_GPU := kernels/copy.cu kernels/exact.cu kernels/recipe/%
# The recipes share their rounding code with C, so nothing in it may be fused.
UNFUSED := kernels/recipe/%

NVCC_FLAGS := -fatbin -std=c++17 -O3 -lineinfo -Werror all-warnings -Xptxas -v -Xfatbin -compress-all
COMMA := ,
code = $(addprefix sm_,$(filter $(1),$(GPUS)))
PORTABLE := $(if $(filter-out 90a,$(GPUS)),sm_80 compute_80)
# $(1): the PTX. $(2): the code to make of it. The front end runs once for each PTX, and takes as long as ptxas.
from = $(if $(strip $(2)),-gencode=arch=compute_$(1)$(COMMA)code=[$(subst $() ,$(COMMA),$(strip $(2)))])
own = $(if $(filter $(1),$(GPUS)),-gencode=arch=compute_$(1)$(COMMA)code=sm_$(1))

# $(1) is a source in these two. GPUs share a PTX wherever __CUDA_ARCH__ does not tell them apart.
targets = $(strip $(if $(filter $(HOPPER_ONLY),$(1)),$(call own,90a),\
	$(if $(filter $(ANY_GPU),$(1)),$(call from,80,$(PORTABLE) $(call code,90a)),\
	$(if $(filter kernels/decode/%,$(1)),$(call from,80,$(PORTABLE)) $(call own,90a),\
	$(if $(filter %/reference.cu,$(1)),$(call from,89,$(call code,89 90a 100 120)),\
	$(if $(filter %/pipelined.cu,$(1)),$(call own,89) $(call own,90a) $(call from,100,$(call code,100 120)),\
	$(call own,89) $(call from,90,$(call code,90a 100 120))))))))
command = $(CUDA)/bin/nvcc $(NVCC_FLAGS) $(call targets,$(1)) $(if $(filter $(UNFUSED),$(1)),--fmad=false) \
	-I $(ROOT)/kernels $(ROOT)/$(1)

# $(1): the source. $(2): its name. NAME.command changes its date only with its text. ptxas's report of
# registers and spills stays in NAME.log. A kernel with no target gets an empty NAME.c.
define kernel_rules
fatbins: kernels/$(2).c
kernels/$(2).command: always
	@mkdir -p kernels
	@echo '$(call command,$(1))' | cmp -s - $$@ || echo '$(call command,$(1))' >$$@
kernels/$(2).fatbin: $(ROOT)/$(1) kernels/$(2).command $(CUDA)/bin/nvcc
	@echo "vea: compiling $(1)" >&2
	@$(VEA_NVCC_LAUNCHER) $(call command,$(1)) -MMD -MP -MF kernels/$(2).d -o $$@ >kernels/$(2).log 2>&1 \
		|| { cat kernels/$(2).log >&2; exit 1; }
ifeq ($(call targets,$(1)),)
kernels/$(2).c: kernels/$(2).command
	@: >$$@
else
kernels/$(2).c: kernels/$(2).fatbin
	@printf '#include "embed.h"\nVEA_EMBED(vea_fatbin_$(2), "$$<");\n' >$$@
endif
-include kernels/$(2).d
endef
$(foreach source,$(KERNELS),$(eval $(call kernel_rules,$(source),$(basename $(notdir $(source))))))

.PHONY: always
.DELETE_ON_ERROR:

# An earlier build's list of dependencies may name a source that has moved.
$(ROOT)/kernels/%.cu: ;
