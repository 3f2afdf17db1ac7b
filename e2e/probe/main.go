// Probe sends real packets for the tests, and serves as their Nomad task.
//
//	probe serve ADDRESS       greet each client with its own address, then echo
//	probe dial ADDRESS        print the greeting: the address the server saw
//	probe hold ADDRESS        keep one connection busy, printing a line per echo
//	probe answer ADDRESS      answer each UDP datagram with its sender's address
//	probe ask ADDRESS         print that answer, if it comes from ADDRESS
//
// A further argument, HOST:PORT, is the address that a client binds to.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"
)

const (
	patience = 4 * time.Second
	lifetime = 30 * time.Minute
)

func main() {
	verbs := map[string]func(string) error{"serve": serve, "dial": dial, "hold": hold, "answer": answer, "ask": ask}
	err := errors.New("usage: probe serve|dial|hold|answer|ask ADDRESS [SOURCE]")
	if (len(os.Args) == 3 || len(os.Args) == 4) && verbs[os.Args[1]] != nil {
		time.AfterFunc(lifetime, func() { os.Exit(0) })
		err = verbs[os.Args[1]](os.Args[2])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "probe:", err)
		os.Exit(1)
	}
}

func serve(address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	fmt.Println("listening")
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			peer, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
			_, _ = fmt.Fprintln(conn, peer)
			_, _ = io.Copy(conn, conn)
			_ = conn.Close()
		}()
	}
}

func dial(address string) error {
	_, err := connect(address)
	return err
}

func hold(address string) error {
	conn, err := connect(address)
	for n := 1; err == nil; n++ {
		time.Sleep(200 * time.Millisecond)
		if _, err = fmt.Fprintln(conn, "echo", n); err == nil {
			err = printLine(conn, time.Minute)
		}
	}
	return err
}

func connect(address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: patience}
	if from := source(); from.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(from)
	}
	conn, err := dialer.Dial("tcp", address)
	if err != nil {
		return nil, err
	}
	return conn, printLine(conn, patience)
}

func source() (from netip.AddrPort) {
	if len(os.Args) == 4 {
		from = netip.MustParseAddrPort(os.Args[3])
	}
	return from
}

// answer is as naive as most UDP servers: it leaves the reply's source to the kernel.
func answer(address string) error {
	conn, err := net.ListenPacket("udp", address)
	if err != nil {
		return err
	}
	fmt.Println("listening")
	for {
		_, sender, err := conn.ReadFrom(make([]byte, 1))
		if err != nil {
			return err
		}
		peer, _, _ := net.SplitHostPort(sender.String())
		_, _ = conn.WriteTo([]byte(peer+"\n"), sender)
	}
}

func ask(address string) error {
	var dialer net.Dialer
	if from := source(); from.IsValid() {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(from)
	}
	conn, err := dialer.Dial("udp", address)
	if err != nil {
		return err
	}
	if _, err = conn.Write([]byte("?")); err != nil {
		return err
	}
	return printLine(conn, patience)
}

func printLine(conn net.Conn, limit time.Duration) error {
	if err := conn.SetReadDeadline(time.Now().Add(limit)); err != nil {
		return err
	}
	line, err := bufio.NewReader(conn).ReadString('\n')
	fmt.Print(line)
	return err
}
