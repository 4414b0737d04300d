// The classes of the Python package. sennit/_native.pyi has their types and docs/api.md their manual.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "logging.hpp"
#include "regions.hpp"
#include "reports.hpp"
#include "transfers.hpp"

namespace sennit::python {
namespace {

using namespace nb::literals;
using Role = PyRequest::Role;
using Seconds = std::optional<double>;

Match match_of(nb::handle tag, nb::handle ignore) {
  return tag.is_none() ? any_tag : Match{unsigned_of(tag, "tag"), word_of(ignore, "ignore")};
}

PyRequest receive(const Owner& owner, sennit_peer* from, nb::handle buffer, Match match) {
  const std::shared_ptr<View> view = buffer.is_none() ? nullptr : sink_of(buffer);
  return launch(owner, Role::receives, view, [&](sennit_request* request) {
    return view ? sennit_recv(owner.get(), from, view->bytes.data(), view->bytes.size(), match.tag,
                              match.ignore, request)
                : sennit_recv_any_size(owner.get(), from, match.tag, match.ignore, request);
  });
}

PyRequest take_notification(const Owner& owner, sennit_peer* from, Match match) {
  return launch(owner, Role::takes_notification, nullptr, [&](sennit_request* request) {
    return sennit_recv_notification(owner.get(), from, match.tag, match.ignore, request);
  });
}

PyRequest start_connect(nb::pointer_and_handle<PyEndpoint> self, const std::string& address,
                        Seconds seconds) {
  const Timeout timeout = timeout_of(seconds);
  return launch(Owner(self.h), Role::meets, nullptr, [&](sennit_request* request) {
    return without_gil(
        [&] { return sennit_connect(self.p->endpoint.get(), address.c_str(), timeout.count(), request); });
  });
}

/// What asyncio asks of a future. sennit/_loop.py has the answers.
void define_future(nb::class_<PyRequest>& request) {
  for (const char* name : {"add_done_callback", "remove_done_callback", "cancelled", "exception", "result",
                           "get_loop", "_make_cancelled_error"}) {
    request.def(name, [name](nb::handle self, const nb::args& arguments, const nb::kwargs& options) {
      return call("sennit._loop", name, self, *arguments, **options);
    });
  }
  request.def("__await__", [](nb::handle self) { return call("sennit._loop", "wait", self); })
      .def_prop_ro("_asyncio_future_blocking",
                   [](nb::handle self) { return call("sennit._loop", "offer", self); })
      .def_rw("_is_future", &PyRequest::is_future)
      .def_rw("_announced", &PyRequest::announced)
      .def_rw("_cancelled_as", &PyRequest::cancelled_as)
      .def_rw("_cancel_message", &PyRequest::cancel_message, nb::for_setter(nb::arg("message").none()))
      .def_prop_ro("_endpoint", [](const PyRequest& self) { return nb::borrow(self.owner().object()); })
      .def_prop_ro("_key", &PyRequest::key)
      .def("_test", [](const PyRequest& self) { return int{self.test()}; })
      .def("_abandon", &PyRequest::abandon)
      .def("_enqueue", &PyRequest::enqueue)
      .def("_dequeue", &PyRequest::dequeue);
}

void define_request(nb::module_& module) {
  nb::class_<PyStatus>(module, "Status", "What a request did.")
      .def_ro("size", &PyStatus::size)
      .def_ro("tag", &PyStatus::tag)
      .def_ro("value", &PyStatus::value)
      .def_ro("source", &PyStatus::source)
      .def_ro("data", &PyStatus::data)
      .def_ro("duration", &PyStatus::duration)
      .def("__repr__", repr_of_status);
  nb::class_<PyRequest> request(
      module, "Request", "An operation in flight. Wait for it, await it or cancel it.", nb::is_generic());
  request.def("wait", &PyRequest::wait, "timeout"_a = nb::none())
      .def("done",
           [](PyRequest& self) {
             return !(self.is_future && nb::cast<bool>(call("sennit._loop", "gather_asks"))) && self.done();
           })
      .def("cancel",
           [](nb::pointer_and_handle<PyRequest> self, const nb::args& arguments, const nb::kwargs& options) {
             if (!self.p->is_future && arguments.size() + options.size() == 0) return self.p->cancel();
             return nb::cast<bool>(call("sennit._loop", "cancel", self.h, *arguments, **options));
           })
      .def("__repr__", repr_of_request);
  define_future(request);
  module.def("wait_all", wait_all, "requests"_a, "timeout"_a = nb::none());
  module.def("wait_any", wait_any, "requests"_a, "timeout"_a = nb::none());
}

void define_peer(nb::module_& module) {
  nb::class_<PyPeer>(module, "Peer", "One life of another endpoint.")
      .def(
          "send",
          [](const PyPeer& self, nb::handle buffer, nb::handle tag) {
            return send(self, source_of(buffer), unsigned_of(tag, "tag"));
          },
          "buffer"_a, "tag"_a = 0)
      .def(
          "recv",
          [](const PyPeer& self, nb::handle buffer, nb::handle tag, nb::handle ignore) {
            return receive(self.owner, self.peer.get(), buffer, match_of(tag, ignore));
          },
          "buffer"_a = nb::none(), "tag"_a = nb::none(), nb::kw_only(), "ignore"_a = 0)
      .def(
          "notify",
          [](const PyPeer& self, nb::handle data, nb::handle tag) {
            const std::shared_ptr<View> view = small_bytes_of(data, "notify");
            const sennit_notice notice{view->bytes.data(), view->bytes.size(), unsigned_of(tag, "tag")};
            return launch(self.owner, Role::acts, nullptr, [&](sennit_request* request) {
              return sennit_notify(self.owner.get(), self.peer.get(), &notice, request);
            });
          },
          "data"_a, "tag"_a = 0)
      .def(
          "notification",
          [](const PyPeer& self, nb::handle tag, nb::handle ignore) {
            return take_notification(self.owner, self.peer.get(), match_of(tag, ignore));
          },
          "tag"_a = nb::none(), nb::kw_only(), "ignore"_a = 0)
      .def("attach", attach, "handle"_a, "timeout"_a = nb::none())
      .def("lost",
           [](const PyPeer& self) {
             return launch(self.owner, Role::watches, nullptr, [&](sennit_request* request) {
               return sennit_peer_watch(self.owner.get(), self.peer.get(), request);
             });
           })
      .def("close", [](const PyPeer& self) { self.peer.close(); })
      .def_prop_ro("name", [](const PyPeer& self) { return text_of(self.peer.name()); })
      .def_prop_ro("alive", [](const PyPeer& self) { return self.peer.alive(); })
      .def_prop_ro("path",
                   [](const PyPeer& self) {
                     const Path path = self.peer.path();
                     return call("sennit._records", "Path", path.link, path.reason, path.staging,
                                 path.encrypted);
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
      .def("__repr__", repr_of_peer);
}

void define_endpoint(nb::module_& module) {
  using Self = nb::pointer_and_handle<PyEndpoint>;
  const auto close = [](PyEndpoint& self) {
    self.close();
    flush_log();
  };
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
      .def_ro("name", &PyEndpoint::name)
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
            return start_connect(self, address, seconds).wait(std::nullopt);
          },
          "address"_a, "timeout"_a = nb::none())
      .def("connect_async", start_connect, "address"_a, "timeout"_a = nb::none())
      .def("accept",
           [](Self self) {
             return launch(Owner(self.h), Role::meets, nullptr, [&](sennit_request* request) {
               return sennit_accept(self.p->endpoint.get(), request);
             });
           })
      .def(
          "recv",
          [](Self self, nb::handle buffer, nb::handle tag, nb::handle ignore) {
            return receive(Owner(self.h), nullptr, buffer, match_of(tag, ignore));
          },
          "buffer"_a = nb::none(), "tag"_a = nb::none(), nb::kw_only(), "ignore"_a = 0)
      .def(
          "notification",
          [](Self self, nb::handle tag, nb::handle ignore) {
            return take_notification(Owner(self.h), nullptr, match_of(tag, ignore));
          },
          "tag"_a = nb::none(), nb::kw_only(), "ignore"_a = 0)
      .def(
          "register",
          [](Self self, nb::handle buffer, bool read_only) {
            return register_region(Owner(self.h), buffer, read_only);
          },
          "buffer"_a, nb::kw_only(), "read_only"_a = false)
      .def(
          "allocate",
          [](Self self, nb::handle nbytes, nb::handle device, bool read_only) {
            return allocate_region(Owner(self.h), nbytes, device, read_only);
          },
          "nbytes"_a, nb::kw_only(), "device"_a = "cpu", "read_only"_a = false)
      .def("pending", [](Self self) { return pending(Owner(self.h)); })
      .def("unreceived", [](Self self) { return unreceived(Owner(self.h)); })
      .def_prop_ro("statistics", totals)
      .def("close", close)
      .def("__repr__", repr_of_endpoint)
      .def("_descriptor", [](const PyEndpoint& self) { return unwrap(self.endpoint.descriptor()); })
      .def("_poll", &PyEndpoint::poll)
      .def("_arm", [](const PyEndpoint& self) { return without_gil([&] { return self.endpoint.arm(); }); })
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [close](PyEndpoint& self, const nb::args& /*exception*/) { close(self); });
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
  start_logging();
  // Later than every hook of the `atexit` module. If no place is left, the last object's end closes an
  // endpoint.
  Py_AtExit(PyEndpoint::close_all);
}
