// Ping sends one ICMP echo request to an IPv4 address and prints the reply. It
// lets the demo run on a machine that has no ping of its own.
package main

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"time"
)

// Each is a type, a code, a checksum, an id and a sequence number.
var (
	request = []byte{8, 0, 0xf7, 0xfd, 0, 1, 0, 1}
	reply   = []byte{0, 0, 0xff, 0xfd, 0, 1, 0, 1}
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: ping ADDRESS")
		os.Exit(2)
	}
	if err := ping(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, "ping:", err)
		os.Exit(1)
	}
}

func ping(address string) error {
	ip := net.ParseIP(address)
	if ip == nil {
		return fmt.Errorf("%q is not an address", address)
	}
	conn, err := net.DialIP("ip4:icmp", nil, &net.IPAddr{IP: ip})
	if err != nil {
		return err
	}
	defer conn.Close()
	start := time.Now()
	if err = conn.SetDeadline(start.Add(10 * time.Second)); err != nil {
		return err
	}
	if _, err = conn.Write(request); err != nil {
		return err
	}
	for packet := make([]byte, 1500); ; {
		n, from, err := conn.ReadFrom(packet)
		if err != nil {
			return err
		}
		if bytes.Equal(packet[:n], reply) {
			fmt.Printf("reply from %s to %s in %s\n", from, conn.LocalAddr(), time.Since(start).Round(time.Microsecond))
			return nil
		}
	}
}
