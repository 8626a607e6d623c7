from multiprocessing import Process

import weft


def client(port: int) -> None:
    with weft.Endpoint() as endpoint:
        server = endpoint.connect("localhost", port)
        endpoint.send(server, b"hello")  # or an array or tensor, on any device


if __name__ == "__main__":
    with weft.Endpoint() as endpoint, endpoint.listen("localhost") as listener:
        Process(target=client, args=[listener.port]).start()
        print(endpoint.recv_bytes(source=listener.accept()))
