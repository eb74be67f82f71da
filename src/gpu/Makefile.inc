libcore_la_SOURCES += \
	src/gpu/cufile.h \
	src/gpu/gpu.h \
	src/gpu/kernels.h
EXTRA_DIST += src/gpu/kernels.cu
if HAVE_CUDA
libcore_la_SOURCES += \
	src/gpu/cufile.c \
	src/gpu/device.h \
	src/gpu/driver.c \
	src/gpu/driver.h \
	src/gpu/gpu.c \
	src/gpu/memory.c \
	src/gpu/module.c \
	src/gpu/queue.c
nodist_libcore_la_SOURCES = src/gpu/image.c
else
libcore_la_SOURCES += src/gpu/absent.c
endif

# The kernels, as an array for the driver. Without nvcc it holds one zero.
CLEANFILES += src/gpu/image.c src/gpu/kernels.fatbin
src/gpu/image.c: src/gpu/kernels.fatbin
	$(AM_V_GEN){ echo '#include <stdint.h>' && echo 'const uint64_t kernel_image[] = {' && \
		od -An -v -tu8 $< | sed 's/[0-9][0-9]*/&U,/g' && echo '0 };'; } >$@.new && mv $@.new $@

src/gpu/kernels.fatbin: src/gpu/kernels.cu src/gpu/kernels.h src/codec/changes.h src/codec/frame.h \
		src/base/floats.h src/base/portable.h
if HAVE_NVCC
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(NVCC) $(NVCC_FLAGS) -I$(srcdir)/src -fatbin -o $@ $<
else
	$(AM_V_GEN)$(MKDIR_P) $(@D) && : >$@
endif
