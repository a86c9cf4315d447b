// Runs one scenario with amqp091-go, and prints what happened.
//
// Usage: interop close|traffic URI
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	closeCount   = 1000
	messageCount = 100
)

func main() {
	scenarios := map[string]func(uri string){"close": closeConnections, "traffic": exchangeMessages}
	if len(os.Args) != 3 || scenarios[os.Args[1]] == nil {
		log.Fatal("usage: interop close|traffic URI")
	}
	scenarios[os.Args[1]](os.Args[2])
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// closeConnections counts the connections that close with no error, returned or notified.
func closeConnections(uri string) {
	cleanCount := 0
	for i := 0; i < closeCount; i++ {
		connection := must(amqp.Dial(uri))
		notifications := connection.NotifyClose(make(chan *amqp.Error, 1))
		must(connection.Channel())
		returned := connection.Close()
		if notified := <-notifications; returned != nil || notified != nil {
			log.Printf("connection %d: Close returned %v, NotifyClose sent %v", i, returned, notified)
			continue
		}
		cleanCount++
	}
	fmt.Println("clean closes:", cleanCount)
}

func exchangeMessages(uri string) {
	connection := must(amqp.Dial(uri))
	channel := must(connection.Channel())
	queue := must(channel.QueueDeclare("orders", true, false, false, false, nil))
	check(channel.QueueBind(queue.Name, "orders.*", "amq.topic", false, nil))
	check(channel.Confirm(false))
	returns := channel.NotifyReturn(make(chan amqp.Return, 1))

	confirmedCount := 0
	for i := 0; i < messageCount; i++ {
		if publishMessage(channel, "orders.new", i) {
			confirmedCount++
		}
	}
	fmt.Println("confirmed:", confirmedCount)
	publishMessage(channel, "unbound", 0)
	fmt.Println("returned:", (<-returns).ReplyText)

	check(channel.Qos(10, 0, false))
	deliveries := must(channel.Consume(queue.Name, "worker", false, false, false, false, nil))
	orderedCount := 0
	for i := 0; i < messageCount; i++ {
		delivery := <-deliveries
		if string(delivery.Body) == fmt.Sprint(i) && delivery.Headers["index"] == int32(i) {
			orderedCount++
		}
		isLast := i == messageCount-1
		if isLast {
			check(delivery.Nack(false, true))
		} else {
			check(delivery.Ack(false))
		}
	}
	fmt.Println("received in order:", orderedCount)
	requeued := <-deliveries
	fmt.Printf("requeued: %s redelivered=%t\n", requeued.Body, requeued.Redelivered)
	check(requeued.Ack(false))

	cancellations := channel.NotifyCancel(make(chan string, 1))
	fmt.Println("deleted with:", must(channel.QueueDelete(queue.Name, false, false, false)))
	fmt.Println("cancelled:", <-cancellations)
	check(connection.Close())
}

// publishMessage publishes a persistent, mandatory message, and reports whether it was confirmed.
func publishMessage(channel *amqp.Channel, key string, index int) bool {
	message := amqp.Publishing{
		DeliveryMode: amqp.Persistent,
		Headers:      amqp.Table{"index": int32(index)},
		Body:         []byte(fmt.Sprint(index)),
	}
	confirmation := must(channel.PublishWithDeferredConfirmWithContext(
		context.Background(), "amq.topic", key, true, false, message))
	return confirmation.Wait()
}
