"""What cases.py needs of each library of GPU arrays. In a rehearsal, PyTorch and JAX use the processor."""

import ctypes
import mmap
import time


class Library:
    device = "cuda:0"
    immutable = False

    def fill_late(self, data, post):
        """Calls post(array) while the work that fills the array is queued.

        Returns its request, and whether the work was still queued after the post, if that is known.
        """
        raise NotImplementedError

    def free_bytes(self):
        """After giving the library's unused memory back. None if it cannot say."""
        return None


class Torch(Library):
    def __init__(self, rehearsal):
        import torch

        self.torch, self.version = torch, torch.__version__
        self.place = "cpu" if rehearsal else "cuda:0"
        if not rehearsal and not torch.cuda.is_available():
            raise ImportError("this PyTorch has no GPU")
        self.device = "rocm:0" if torch.version.hip else self.place

    def upload(self, data):
        return self.torch.frombuffer(bytearray(data), dtype=self.torch.uint8).to(self.place)

    def download(self, array):
        return array.view(self.torch.uint8).cpu().numpy().tobytes()

    def view(self, region):
        return region.tensor()

    def finish(self):
        if self.place != "cpu":
            self.torch.cuda.synchronize()

    def fill_late(self, data, post):
        source = self.upload(data)
        if self.place == "cpu":
            return post(source), None
        array, stream = self.torch.zeros_like(source), self.torch.cuda.Stream()
        self.torch.cuda._sleep(1)
        self.finish()
        with self.torch.cuda.stream(stream):
            self.torch.cuda._sleep(1_000_000_000)
            array.copy_(source)
            request, early = post(array), not stream.query()
        stream.synchronize()
        return request, early

    def free_bytes(self):
        if self.place == "cpu":
            return None
        self.torch.cuda.empty_cache()
        return self.torch.cuda.mem_get_info()[0]


class CuPy(Library):
    def __init__(self, rehearsal):
        if rehearsal:
            raise ImportError("CuPy needs a real GPU")
        import cupy
        import numpy

        self.cupy, self.numpy, self.version = cupy, numpy, cupy.__version__

    def upload(self, data):
        return self.cupy.asarray(self.numpy.frombuffer(data, "uint8"))

    def download(self, array):
        return array.get().tobytes()

    def view(self, region):
        return self.cupy.from_dlpack(region)

    def finish(self):
        self.cupy.cuda.Device().synchronize()

    def fill_late(self, data, post):
        source, array = self.upload(data), self.upload(bytes(len(data)))
        self.finish()
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.launch_host_func(time.sleep, 0.5)
            array.data.copy_from_device_async(source.data, len(data), stream)
            request, early = post(array), not stream.done
        stream.synchronize()
        return request, early

    def free_bytes(self):
        self.cupy.get_default_memory_pool().free_all_blocks()
        return self.cupy.cuda.Device().mem_info[0]


class Jax(Library):
    immutable = True

    def __init__(self, rehearsal):
        import jax
        import numpy

        self.jax, self.numpy, self.version = jax, numpy, jax.__version__
        if rehearsal:
            jax.config.update("jax_platforms", "cpu")
            self.device = "cpu"
        elif jax.default_backend() != "gpu":
            raise ImportError("this JAX has no GPU")

    def upload(self, data):
        return self.jax.device_put(self.numpy.frombuffer(data, "uint8"))

    def download(self, array):
        return self.numpy.asarray(array).tobytes()

    def view(self, region):
        return self.jax.dlpack.from_dlpack(region)

    def finish(self):
        """An array is ready by the time that JAX hands out its address."""

    def fill_late(self, data, post):
        # 256 additions leave a byte as it was.
        return post(self.jax.lax.fori_loop(0, 256 * 40, lambda _, array: array + 1, self.upload(data))), None


class Driver(Library):
    """Arrays of the CUDA driver's own, which need no package."""

    version = "libcuda.so.1"

    def __init__(self, _rehearsal):
        try:
            self.cuda = ctypes.CDLL(self.version)
        except OSError as error:
            raise ImportError(error) from error
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", 0))

    def call(self, name, *arguments):
        status = getattr(self.cuda, name)(
            *(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        )
        if status != 0:
            raise RuntimeError(f"{name} answered {status}")

    def make(self, name, *arguments):
        made = ctypes.c_uint64()
        self.call(name, ctypes.byref(made), *arguments)
        return made.value

    def upload(self, data):
        array = _Array(self, len(data))
        self.call("cuMemcpy", array.address, data, len(data))
        self.finish()
        return array

    def download(self, array):
        host = ctypes.create_string_buffer(array.size)
        self.call("cuMemcpy", host, array.address, array.size)
        return host.raw

    view = None

    def finish(self):
        self.call("cuCtxSynchronize")

    def fill_late(self, data, post):
        source, array = self.upload(data), self.upload(bytes(len(data)))
        stream = self.make("cuStreamCreate", 1)
        self.page = mmap.mmap(-1, mmap.PAGESIZE)
        flag = ctypes.c_uint32.from_buffer(self.page)
        self.call("cuMemHostRegister_v2", ctypes.addressof(flag), mmap.PAGESIZE, 3)
        self.call("cuStreamWaitValue32_v2", stream, ctypes.addressof(flag), 1, 0)
        self.call("cuMemcpyAsync", array.address, source.address, len(data), stream)
        array.__cuda_array_interface__["stream"] = stream
        request = post(array)
        flag.value = 1
        self.finish()
        return request, True


class _Array:
    def __init__(self, driver, size):
        self.driver, self.size, self.address = driver, size, driver.make("cuMemAlloc_v2", size)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }

    def __del__(self):
        self.driver.cuda.cuMemFree_v2(ctypes.c_uint64(self.address))


LIBRARIES = {"driver": Driver, "torch": Torch, "cupy": CuPy, "jax": Jax}
