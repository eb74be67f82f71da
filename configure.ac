AC_PREREQ([2.71])
AC_INIT([ckptfs], [0.2.0])
AC_CONFIG_SRCDIR([src/include/ckptfs/ckptfs.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([build-aux/m4])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-pax -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AM_PROG_AR
LT_INIT([disable-static])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

PKG_CHECK_MODULES([LIB], [liburing >= 2.1 jansson >= 2.14 libxxhash >= 0.8 libzstd >= 1.4.8])
AC_CHECK_LIB([deflate], [libdeflate_crc32], [LIB_LIBS="$LIB_LIBS -ldeflate"],
	     [AC_MSG_ERROR([libdeflate was not found])])
# Only the headers are needed: these are loaded when a URL is first used.
PKG_CHECK_MODULES([NET], [libcurl >= 7.68 openssl >= 1.1.1 expat])
PKG_CHECK_MODULES([FUSE], [fuse3 >= 3.12])
PKG_CHECK_MODULES([CHECK], [check], [have_check=yes], [have_check=no])
AM_CONDITIONAL([HAVE_CHECK], [test "$have_check" = yes])
PKG_CHECK_MODULES([PYTHON], [python3 >= 3.11], [have_python=yes], [have_python=no])
AM_CONDITIONAL([HAVE_PYTHON], [test "$have_python" = yes])
AC_CHECK_PROG([have_scdoc], [scdoc], [yes], [no])
AM_CONDITIONAL([HAVE_SCDOC], [test "$have_scdoc" = yes])

# Only the headers and nvcc are needed: the driver is loaded at run time.
AC_ARG_WITH([cuda],
	    [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@],
			    [load onto GPUs, using DIR/include/cuda.h @<:@default: if found@:>@])],
	    [], [with_cuda=auto])
AS_CASE([$with_cuda], [auto|yes], [cuda_dir=${CUDA_HOME:-/usr/local/cuda}], [cuda_dir=$with_cuda])
have_cuda=no
AS_IF([test "$with_cuda" != no], [
	AS_IF([test -d "$cuda_dir/include"], [CUDA_CFLAGS="-isystem $cuda_dir/include"])
	saved_CPPFLAGS=$CPPFLAGS
	CPPFLAGS="$CPPFLAGS $CUDA_CFLAGS"
	AC_CHECK_HEADER([cuda.h], [have_cuda=yes])
	CPPFLAGS=$saved_CPPFLAGS
	AS_IF([test "$have_cuda" = no && test "$with_cuda" != auto],
	      [AC_MSG_ERROR([cuda.h was not found in $cuda_dir/include])])
])
AS_IF([test "$have_cuda" = no],
      [AC_MSG_WARN([building without the CUDA headers: GPU loads will be refused])])
AC_SUBST([CUDA_CFLAGS])
AM_CONDITIONAL([HAVE_CUDA], [test "$have_cuda" = yes])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "$enable_werror" = yes], [WERROR=-Werror NVCC_FLAGS='-Werror all-warnings'])
AC_SUBST([WERROR])

# Machine code for Ampere to Blackwell, as far as this nvcc knows them, and PTX for the rest. The
# host's compiler only preprocesses, so its version does not matter.
AC_ARG_VAR([NVCC], [CUDA's compiler, 12.1 or newer])
have_nvcc=no
AS_IF([test "$have_cuda" = yes], [AC_PATH_PROG([NVCC], [nvcc], [], [$cuda_dir/bin:$PATH])])
AS_IF([test "$have_cuda" = yes && test -n "$NVCC"], [
	NVCC_FLAGS="$NVCC_FLAGS -allow-unsupported-compiler -Xfatbin -compress-all"
	NVCC_FLAGS="$NVCC_FLAGS -arch=compute_80 -code=compute_80"
	for code in $($NVCC --list-gpu-code | grep -xE 'sm_(80|90|100|120)'); do
		NVCC_FLAGS="$NVCC_FLAGS,$code"
	done
	AC_MSG_CHECKING([whether $NVCC can build the kernels])
	echo 'struct big { char c@<:@8192@:>@; }; __global__ void run(const __grid_constant__ big) {}' >conftest.cu
	AS_IF([$NVCC -allow-unsupported-compiler -arch=sm_80 -cubin -o conftest.cubin conftest.cu >&AS_MESSAGE_LOG_FD 2>&1],
	      [have_nvcc=yes])
	AC_MSG_RESULT([$have_nvcc])
])
AS_IF([test "$have_cuda" = yes && test "$have_nvcc" = no],
      [AC_MSG_WARN([building without kernels, which need nvcc 12.1 and g++: the processor will decode])])
AC_SUBST([NVCC_FLAGS])
AM_CONDITIONAL([HAVE_NVCC], [test "$have_nvcc" = yes])

AC_ARG_ENABLE([fuzzers],
	      [AS_HELP_STRING([--enable-fuzzers], [build the libFuzzer targets (needs CC=clang)])])
AM_CONDITIONAL([FUZZERS], [test "$enable_fuzzers" = yes])

AC_CONFIG_FILES([Makefile src/ckptfs.pc])
AC_OUTPUT

AC_MSG_NOTICE([ckptfs $VERSION
  GPU loads:   $have_cuda
  GPU kernels: $have_nvcc
  Python:      $have_python
  unit tests:  $have_check
  man pages:   $have_scdoc])
