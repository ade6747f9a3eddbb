package mover

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"path/filepath"
	"time"
)

// serverName is in every key's certificate. Trust rests on the key, which only one move's pods have.
const serverName = "mover"

// NewKey returns the files of a key for one move, with which its movers know each other.
func NewKey() (map[string][]byte, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	// The key ends with its move, and nodes' clocks differ, so the dates are wide.
	template := &x509.Certificate{
		DNSNames: []string{serverName}, NotBefore: time.Now().AddDate(0, 0, -1), NotAfter: time.Now().AddDate(1, 0, 0),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	key, err := x509.MarshalPKCS8PrivateKey(private)
	return map[string][]byte{
		CertFile: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}),
		KeyFile:  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}),
	}, err
}

// tlsConfig serves both ends. The pass's name is the protocol, so the handshake fails unless they agree on it.
func (p Pass) tlsConfig() (*tls.Config, error) {
	key, err := tls.LoadX509KeyPair(filepath.Join(p.KeyDir, CertFile), filepath.Join(p.KeyDir, KeyFile))
	if err != nil {
		return nil, fmt.Errorf("load the move's key: %w", err)
	}
	peers := x509.NewCertPool()
	peers.AddCert(key.Leaf)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{key}, ServerName: serverName, NextProtos: []string{p.Name},
		RootCAs: peers, ClientCAs: peers, ClientAuth: tls.RequireAndVerifyClientCert, DynamicRecordSizingDisabled: true,
	}, nil
}

// pump copies a stream in large pieces. io.Copy would let either end choose small ones.
func pump(to io.Writer, from io.Reader) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, 256<<10))
	return err
}
