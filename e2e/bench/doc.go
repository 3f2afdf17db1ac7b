// Package bench times cnimux against calling its children directly. It builds
// only with the tag "bench", and never fails on time: see `make bench`.
package bench
