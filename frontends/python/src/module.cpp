// The classes of the Python package. sennit/_native.pyi has their types and docs/api.md their manual.
#include <fmt/core.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "requests.hpp"

namespace sennit::python {
namespace {

using namespace nb::literals;
using Role = PyRequest::Role;
using Seconds = std::optional<double>;

/// The region is declared last, so it closes before its memory goes.
struct PyRegion {
  Owner owner;
  std::shared_ptr<View> view;  ///< Null once a registered region is closed.
  std::shared_ptr<Region> region;
};

struct PyRemote {
  Owner owner;
  Remote remote;
};

struct PyTransfer {
  Owner owner;
  std::shared_ptr<View> view;
  Transfer transfer;
};

std::shared_ptr<View> source_of(nb::handle object) {
  if (!nb::isinstance<PyRegion>(object)) return view_of(object);
  const std::shared_ptr<View>& view = nb::cast<PyRegion&>(object).view;
  if (!view) raise({Errc::invalid_argument, "this region is closed, and has let go of its buffer"});
  return view;
}

std::shared_ptr<View> sink_of(nb::handle object,
                              const char* remedy = "Pass a bytearray or a writable array.") {
  std::shared_ptr<View> view = source_of(object);
  if (view->read_only) raise({Errc::invalid_argument, fmt::format("this buffer is read-only. {}", remedy)});
  return view;
}

/// Bytes that the C++ API copies during the call.
std::shared_ptr<View> small_bytes_of(nb::handle object, const char* name) {
  if (PyObject_CheckBuffer(object.ptr()) == 0 || nb::isinstance<PyRegion>(object))
    throw nb::type_error(fmt::format("{} takes bytes, not {}", name, Py_TYPE(object.ptr())->tp_name).c_str());
  return view_of(object);
}

struct NoticeArgument {
  explicit NoticeArgument(nb::handle object)
      : view(object.is_none() ? nullptr : small_bytes_of(object, "notify")) {}
  [[nodiscard]] Notice get() const { return view ? Notice(view->bytes) : std::nullopt; }
  std::shared_ptr<View> view;
};

struct BlocksArgument {
  BlocksArgument(nb::handle local_offsets, nb::handle remote_offsets, nb::handle each_size)
      : locals(local_offsets, "local_offsets"), remotes(remote_offsets, "remote_offsets") {
    if (!each_size.is_none()) sizes.emplace(each_size, "sizes");
  }
  [[nodiscard]] Blocks get() const {
    return {locals.numbers(), remotes.numbers(), sizes ? std::optional(sizes->numbers()) : std::nullopt};
  }
  Integers locals;
  Integers remotes;
  std::optional<Integers> sizes;
};

/// `from` is an Endpoint or a Peer.
template <typename From>
PyRequest receive(const Owner& owner, const From& from, nb::handle buffer, nb::handle tag,
                  nb::handle ignore) {
  const Match match = tag.is_none() ? any_tag : Match{unsigned_of(tag, "tag"), word_of(ignore, "ignore")};
  if (buffer.is_none()) return {owner, {nullptr, from.recv_message(match)}, Role::receives};
  const std::shared_ptr<View> view = sink_of(buffer);
  owner->settle(*view);
  return {owner, {view, from.recv(view->bytes, match)}, Role::receives};
}

template <bool writes>
PyRequest move(const PyRemote& self, nb::handle local, nb::handle local_offsets, nb::handle remote_offsets,
               nb::handle sizes, nb::handle notify) {
  const std::shared_ptr<View> view = writes ? source_of(local) : sink_of(local);
  const BlocksArgument blocks(local_offsets, remote_offsets, sizes);
  const NoticeArgument notice(notify);
  self.owner->settle(*view);
  Request request = without_gil([&] {
    return writes ? self.remote.write(view->bytes, blocks.get(), notice.get())
                  : self.remote.read(view->bytes, blocks.get(), notice.get());
  });
  return {self.owner, {view, std::move(request)}, Role::acts};
}

template <bool writes>
PyTransfer prepare(const PyRemote& self, nb::handle local, nb::handle local_offsets,
                   nb::handle remote_offsets, nb::handle sizes) {
  const std::shared_ptr<View> view = writes ? source_of(local) : sink_of(local);
  const BlocksArgument blocks(local_offsets, remote_offsets, sizes);
  return {self.owner, view, unwrap(without_gil([&] {
            return writes ? self.remote.prepare_write(view->bytes, blocks.get())
                          : self.remote.prepare_read(view->bytes, blocks.get());
          }))};
}

PyRequest acting(const Owner& owner, Request request) {
  return {owner, {nullptr, std::move(request)}, Role::acts};
}

int export_region(PyObject* object, Py_buffer* buffer, int flags) {
  const PyRegion* self = nb::inst_ready(object) ? nb::inst_ptr<PyRegion>(object) : nullptr;
  if (self != nullptr && self->view && self->view->allocation &&
      self->region->device().kind == MemoryKind::host)
    return PyBuffer_FillInfo(buffer, object, self->view->bytes.data(), std::ssize(self->view->bytes), 0,
                             flags);
  buffer->obj = nullptr;
  PyErr_SetString(
      PyExc_BufferError,
      "only host memory from allocate() is a buffer. Use the array that was registered, or DLPack.");
  return -1;
}

int dlpack_device_of(MemoryKind kind) {
  return kind == MemoryKind::host   ? nb::device::cpu::value
         : kind == MemoryKind::cuda ? nb::device::cuda::value
                                    : nb::device::rocm::value;
}

/// An object that speaks DLPack for the region's memory.
nb::object array_of(nb::pointer_and_handle<PyRegion> self) {
  const std::shared_ptr<View>& view = self.p->view;
  if (!view || !view->allocation)
    throw nb::buffer_error("only memory from allocate() can be viewed. Use the array that was registered.");
  const Device device = self.p->region->device();
  return nb::cast(nb::ndarray<nb::array_api, std::uint8_t>(view->bytes.data(), {view->bytes.size()}, self.h,
                                                           {}, nb::dtype<std::uint8_t>(),
                                                           dlpack_device_of(device.kind), device.index));
}

void define_request(nb::module_& module) {
  nb::class_<PyStatus>(module, "Status", "What a request did.")
      .def_ro("size", &PyStatus::size)
      .def_ro("tag", &PyStatus::tag)
      .def_ro("value", &PyStatus::value)
      .def_ro("source", &PyStatus::source)
      .def_ro("data", &PyStatus::data)
      .def("__repr__", [](const PyStatus& self) {
        return fmt::format("Status(size={}, tag={}, value={})", self.size, self.tag, self.value);
      });
  nb::class_<PyRequest>(module, "Request", "An operation in flight. Wait for it, await it or cancel it.")
      .def("wait", &PyRequest::wait, "timeout"_a = nb::none())
      .def("done", &PyRequest::done)
      .def("cancel", &PyRequest::cancel)
      .def("_abandon", &PyRequest::abandon)
      .def("_enqueue", &PyRequest::enqueue)
      .def("__await__", [](nb::handle self) { return call("sennit._loop", "wait", self); })
      // These three make it a coroutine, which asyncio runs with no wrapper.
      .def(
          "send",
          [](nb::pointer_and_handle<PyRequest> self, nb::handle /*value*/) {
            return call("sennit._loop", "step", self.p->owner().object(), self.h);
          },
          "value"_a.none())
      .def("throw", [](nb::handle self, nb::handle error) { call("sennit._loop", "throw", self, error); })
      .def("close", [](nb::handle /*self*/) {});
}

void define_region(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_region)}, {}}};
  const auto close = [](PyRegion& self) {
    without_gil([&] {
      self.region->close();
      return true;
    });
    if (self.view && !self.view->allocation) self.view.reset();
  };
  nb::class_<PyRegion>(module, "Region", "Memory that peers can read and write.",
                       nb::type_slots(slots.data()))
      .def_prop_ro("handle",
                   [](const PyRegion& self) {
                     return nb::bytes(self.region->handle().data(), self.region->handle().size());
                   })
      .def_prop_ro("size", [](const PyRegion& self) { return self.region->bytes().size(); })
      .def(
          "numpy",
          [](nb::handle self, nb::handle dtype, nb::handle shape) {
            return call("sennit._arrays", "as_numpy", self, dtype, shape);
          },
          "dtype"_a = "uint8", "shape"_a = -1)
      .def(
          "tensor",
          [](nb::handle self, nb::handle dtype, nb::handle shape) {
            return call("sennit._arrays", "as_tensor", self, dtype, shape);
          },
          "dtype"_a = nb::none(), "shape"_a = -1)
      .def("__dlpack__",
           [](nb::pointer_and_handle<PyRegion> self, const nb::kwargs& options) {
             // Sennit leaves no work on any stream, so the consumer has nothing to wait for.
             if (options.contains("stream")) nb::del(options["stream"]);
             return array_of(self).attr("__dlpack__")(**options);
           })
      .def("__dlpack_device__",
           [](const PyRegion& self) {
             return nb::make_tuple(dlpack_device_of(self.region->device().kind), self.region->device().index);
           })
      .def("close", close)
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [close](PyRegion& self, const nb::args& /*exception*/) { close(self); });
}

void define_remote(nb::module_& module) {
  nb::class_<PyTransfer>(module, "Transfer", "A checked read or write that can be posted many times.")
      .def(
          "post",
          [](const PyTransfer& self, nb::handle notify) -> PyRequest {
            const NoticeArgument notice(notify);
            self.owner->settle(*self.view);
            return {self.owner,
                    {self.view, without_gil([&] { return self.transfer.post(notice.get()); })},
                    Role::acts};
          },
          nb::kw_only(), "notify"_a = nb::none())
      .def_prop_ro("size", [](const PyTransfer& self) { return self.transfer.size(); })
      .def_prop_ro("blocks", [](const PyTransfer& self) { return self.transfer.blocks(); });

  nb::class_<PyRemote> remote(module, "Remote", "A peer's region.");
  const auto define = [&](const char* name, auto function, auto... more) {
    remote.def(name, function, "local"_a, nb::kw_only(), "local_offsets"_a = 0, "remote_offsets"_a = 0,
               "sizes"_a = nb::none(), more...);
  };
  define("read", move<false>, "notify"_a = nb::none());
  define("write", move<true>, "notify"_a = nb::none());
  define("prepare_read", prepare<false>);
  define("prepare_write", prepare<true>);
  remote
      .def(
          "fetch_add",
          [](const PyRemote& self, nb::handle offset, nb::handle amount) {
            return acting(self.owner,
                          self.remote.fetch_add(word_of(offset, "offset"), word_of(amount, "amount")));
          },
          "offset"_a, "amount"_a)
      .def(
          "exchange",
          [](const PyRemote& self, nb::handle offset, nb::handle value) {
            return acting(self.owner,
                          self.remote.exchange(word_of(offset, "offset"), word_of(value, "value")));
          },
          "offset"_a, "value"_a)
      .def(
          "compare_exchange",
          [](const PyRemote& self, nb::handle offset, nb::handle expected, nb::handle value) {
            return acting(self.owner, self.remote.compare_exchange(word_of(offset, "offset"),
                                                                   word_of(expected, "expected"),
                                                                   word_of(value, "value")));
          },
          "offset"_a, "expected"_a, "value"_a)
      .def_prop_ro("size", [](const PyRemote& self) { return self.remote.size(); })
      .def_prop_ro("mapped", [](const PyRemote& self) { return self.remote.mapped(); });
}

void define_peer(nb::module_& module) {
  nb::class_<PyPeer>(module, "Peer", "One life of another endpoint.")
      .def(
          "send",
          [](const PyPeer& self, nb::handle buffer, nb::handle tag) -> PyRequest {
            const std::shared_ptr<View> view = source_of(buffer);
            self.owner->settle(*view);
            return {self.owner, {view, self.peer.send(view->bytes, unsigned_of(tag, "tag"))}, Role::acts};
          },
          "buffer"_a, "tag"_a = 0)
      .def(
          "recv",
          [](const PyPeer& self, nb::handle buffer, nb::handle tag, nb::handle ignore) {
            return receive(self.owner, self.peer, buffer, tag, ignore);
          },
          "buffer"_a = nb::none(), "tag"_a = nb::none(), nb::kw_only(), "ignore"_a = 0)
      .def(
          "notify",
          [](const PyPeer& self, nb::handle data) {
            return acting(self.owner, self.peer.notify(small_bytes_of(data, "notify")->bytes));
          },
          "data"_a)
      .def("notification",
           [](const PyPeer& self) {
             return PyRequest(self.owner, {nullptr, self.peer.notification()}, Role::receives);
           })
      .def(
          "attach",
          [](const PyPeer& self, nb::handle handle, Seconds seconds) {
            const std::shared_ptr<View> view = small_bytes_of(handle, "attach");
            const Timeout timeout = timeout_of(seconds);
            return PyRemote{self.owner,
                            unwrap(without_gil([&] { return self.peer.attach(view->bytes, timeout); }))};
          },
          "handle"_a, "timeout"_a = nb::none())
      .def("close", [](const PyPeer& self) { self.peer.close(); })
      .def_prop_ro("name", [](const PyPeer& self) { return self.peer.name(); })
      .def_prop_ro("alive", [](const PyPeer& self) { return self.peer.alive(); })
      .def_prop_ro("path",
                   [](const PyPeer& self) {
                     const Path path = self.peer.path();
                     return call("sennit._records", "Path", path.link, path.reason, path.staging);
                   })
      .def_prop_ro("statistics",
                   [](const PyPeer& self) {
                     const Statistics counts = self.peer.statistics();
                     return call("sennit._records", "Statistics", counts.messages_sent,
                                 counts.messages_received, counts.bytes_sent, counts.bytes_received,
                                 counts.direct_bytes, counts.device_direct_bytes, counts.device_staged_bytes);
                   })
      .def(
          "__eq__", [](const PyPeer& self, const PyPeer& other) { return self.peer == other.peer; },
          nb::is_operator())
      .def("__hash__", [](const PyPeer& self) { return self.peer.id(); })
      .def("__repr__", [](const PyPeer& self) {
        return fmt::format("<sennit.Peer {} over {}{}>", self.peer.id(), self.peer.path().link,
                           self.peer.alive() ? "" : ", lost");
      });
}

void define_endpoint(nb::module_& module) {
  using Self = nb::pointer_and_handle<PyEndpoint>;
  nb::class_<PyEndpoint>(module, "Endpoint", "A process's door to its peers. Any thread may use it.",
                         nb::is_weak_referenceable())
      .def(
          "__init__",
          [](PyEndpoint* self, nb::handle listen, const std::string& name, bool synchronize,
             const nb::kwargs& settings) {
            Options options{.name = name};
            if (!listen.is_none()) options.listen = nb::str(listen).c_str();
            for (const auto [key, value] : settings) {
              options.settings.emplace_back(
                  nb::cast<std::string>(key),
                  nb::cast<std::string>(call("sennit._records", "setting_text", value)));
            }
            new (self) PyEndpoint(std::move(options), synchronize);
          },
          nb::kw_only(), "listen"_a = nb::none(), "name"_a = "", "synchronize"_a = true, "settings"_a)
      .def_prop_ro("address", [](const PyEndpoint& self) { return self.endpoint.address(); })
      .def_prop_ro("port", [](const PyEndpoint& self) { return self.endpoint.port(); })
      .def_ro("closed", &PyEndpoint::closed)
      .def_prop_ro("peers",
                   [](Self self) {
                     nb::list peers;
                     for (Peer& peer : self.p->endpoint.peers())
                       peers.append(PyPeer{Owner(self.h), std::move(peer)});
                     return peers;
                   })
      .def(
          "connect",
          [](Self self, const std::string& address, Seconds seconds) {
            const Timeout timeout = timeout_of(seconds);
            return PyPeer{Owner(self.h),
                          unwrap(without_gil([&] { return self.p->endpoint.connect(address, timeout); }))};
          },
          "address"_a, "timeout"_a = nb::none())
      .def(
          "recv",
          [](Self self, nb::handle buffer, nb::handle tag, nb::handle ignore) {
            return receive(Owner(self.h), self.p->endpoint, buffer, tag, ignore);
          },
          "buffer"_a = nb::none(), "tag"_a = nb::none(), nb::kw_only(), "ignore"_a = 0)
      .def("notification",
           [](Self self) {
             return PyRequest(Owner(self.h), {nullptr, self.p->endpoint.notification()}, Role::receives);
           })
      .def(
          "register",
          [](Self self, nb::handle buffer, bool read_only) {
            const std::shared_ptr<View> view =
                read_only ? source_of(buffer)
                          : sink_of(buffer, "Pass read_only=True to let peers only read it.");
            self.p->settle(*view);
            const Endpoint& endpoint = self.p->endpoint;
            Region region = unwrap(read_only ? endpoint.register_read_only(view->bytes)
                                             : endpoint.register_memory(view->bytes));
            return PyRegion{Owner(self.h), view, std::make_shared<Region>(std::move(region))};
          },
          "buffer"_a, nb::kw_only(), "read_only"_a = false)
      .def(
          "allocate",
          [](Self self, nb::handle nbytes, nb::handle device) {
            const std::size_t size = unsigned_of(nbytes, "nbytes");
            const nb::object place = call("sennit._arrays", "parse_device", device);
            const Device where{static_cast<MemoryKind>(nb::cast<int>(place[0])), nb::cast<int>(place[1])};
            auto view = std::make_shared<View>();
            view->allocation = std::make_shared<Region>(
                unwrap(without_gil([&] { return self.p->endpoint.allocate(size, where); })));
            view->bytes = view->allocation->bytes();
            if (where.kind != MemoryKind::host) view->on_device = place;
            return PyRegion{Owner(self.h), view, view->allocation};
          },
          "nbytes"_a, nb::kw_only(), "device"_a = "cpu")
      .def("close", &PyEndpoint::close)
      .def("_descriptor", [](const PyEndpoint& self) { return unwrap(self.endpoint.descriptor()); })
      .def("_poll", &PyEndpoint::poll)
      .def("_arm", [](const PyEndpoint& self) { return without_gil([&] { return self.endpoint.arm(); }); })
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](PyEndpoint& self, const nb::args& /*exception*/) { self.close(); });
}

}  // namespace
}  // namespace sennit::python

NB_MODULE(_native, module) {  // NOLINT: the macro's own code
  using namespace sennit::python;
  // Objects that a program keeps until it exits are no fault of its.
  nb::set_leak_warnings(false);
  define_request(module);
  define_region(module);
  define_remote(module);
  define_peer(module);
  define_endpoint(module);
  module.attr("version") = sennit::version();
  // Later than every hook of the `atexit` module. If no place is left, the last object's end closes an
  // endpoint.
  Py_AtExit(PyEndpoint::close_all);
}
