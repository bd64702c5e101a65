/* Reserves offsets of a CUDA generator as PyTorch's own kernels do: under the generator's lock.
 * Python offers only a read and a write, between which another thread's op could take them too. */
#include "binding.h"

#include <dlfcn.h>
#include <pthread.h>

/* The start of c10::GeneratorImpl, whose lock is a public member. */
typedef struct generator {
    void *methods;
    uint64_t references;
    pthread_mutex_t lock;
    int8_t device_type, device;
} generator;

typedef struct seed_and_offset {
    uint64_t seed, offset;
} seed_and_offset;

enum { TORCH_DEVICE_CUDA = 1 };

/* at::CUDAGeneratorImpl::philox_engine_inputs(uint64_t increment) */
static seed_and_offset (*advance)(generator *self, uint64_t increment);

/* reserve_offsets(generator._cdata, count) gives the seed and the first offset. The current stream
 * must not be capturing a graph. */
PyObject *fwpy_reserve_offsets(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected a generator's address and a count");
    generator *self = PyLong_AsVoidPtr(arguments[0]);
    uint64_t increment = PyLong_AsUnsignedLongLong(arguments[1]);
    if (PyErr_Occurred())
        return NULL;
    void *library = advance ? NULL : dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library)
        *(void **)&advance = dlsym(library, "_ZN2at17CUDAGeneratorImpl20philox_engine_inputsEm");
    if (!advance || self->device_type != TORCH_DEVICE_CUDA)
        return PyErr_Format(PyExc_RuntimeError,
                            "fusewright does not know this PyTorch's generator");
    /* The thread that has the lock may be waiting for the GIL. */
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&self->lock);
    seed_and_offset first = advance(self, increment);
    pthread_mutex_unlock(&self->lock);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("KK", first.seed, first.offset);
}
