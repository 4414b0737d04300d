import numpy as np
import sennit

# Two endpoints stand for two processes. Pass the address and the handle by any channel you have.
with sennit.Endpoint() as prefill, sennit.Endpoint() as decode:
    cache = prefill.allocate(1024 * 8192)  # Or prefill.register(tensor).
    cache.numpy(np.float16)[:] = 1.5

    peer = decode.connect(prefill.address)
    remote = peer.attach(cache.handle)
    pages = np.zeros((3, 4096), np.float16)
    wanted = np.array([7, 900, 12]) * 8192
    remote.read(pages, local_offsets=[0, 8192, 16384], remote_offsets=wanted, sizes=8192, notify=b"17").wait()

    assert (pages == 1.5).all() and prefill.notification().wait(timeout=5).data == b"17"
    print(peer.path.link, peer.path.reason, sep=": ")
