# What the program embeds, and what the library exports. embed.lua runs every time, and rewrites only what changed.

.PHONY: resources

program: resources
resources:
	@cd $(ROOT) && luajit core/program/embed.lua "$(CURDIR)/embedded"

# libvea.so exports what vea.h declares and nothing else. Programs find it by its soname.
library: exports.map libvea.so.1
exports.map: $(wildcard $(ROOT)/core/vea/*.h)
	@{ echo '{ global:'; sed -nE 's/^[a-z][^(;]*\b(vea_[a-z0-9_]+)\(.*/\1;/p' $^; echo 'local: *; };'; } >$@
	@rm -f libvea.so
libvea.so.1:
	@ln -sf libvea.so $@
