package trivium.examples;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.Delivery;
import java.util.List;
import java.util.Map;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeoutException;

/**
 * A failed payment is tried again after a pause, and parked when it has failed too often.
 *
 * <p>The broker does the waiting: a rejected message is dead-lettered to a queue with no consumer,
 * expires there, and is dead-lettered back.
 */
public final class DeadLetterRetry {
    private static final String PAYMENTS = "examples.payments";
    private static final String WAITING = "examples.payments.waiting";
    private static final int PAUSE_MS = 200;
    private static final int MAX_ATTEMPTS = 3;

    public static void main(String[] args) throws Exception {
        try (Connection connection = Broker.connect(args)) {
            Channel channel = Broker.openConfirmChannel(connection);
            channel.queueDeclare(PAYMENTS, true, false, false, Map.of(
                    "x-dead-letter-exchange", "",
                    "x-dead-letter-routing-key", WAITING));
            channel.queueDeclare(WAITING, true, false, false, Map.of(
                    "x-message-ttl", PAUSE_MS,
                    "x-dead-letter-exchange", "",
                    "x-dead-letter-routing-key", PAYMENTS));
            var parked = Mailbox.open(channel, "parked");

            var deliveries = new LinkedBlockingQueue<Delivery>();
            channel.basicConsume(PAYMENTS, false, (tag, payment) -> deliveries.add(payment), tag -> {});

            for (String card : List.of("slow card", "expired card")) {
                Broker.publish(channel, "", PAYMENTS, card);
                Delivery payment;
                do {
                    payment = deliveries.poll(Broker.TIMEOUT_MS, MILLISECONDS);
                    if (payment == null) {
                        throw new TimeoutException("the payment by " + card + " did not arrive");
                    }
                } while (!settle(channel, payment, parked));
            }
            parked.print();
        }
    }

    /** Makes one attempt. Returns false if the payment will be redelivered. */
    private static boolean settle(Channel channel, Delivery payment, Mailbox parked) throws Exception {
        String card = new String(payment.getBody(), UTF_8);
        long tag = payment.getEnvelope().getDeliveryTag();
        long attempt = countRejections(payment) + 1;
        boolean paid = card.equals("slow card") && attempt > 1;
        System.out.println(card + ": attempt " + attempt + (paid ? " succeeded" : " failed"));

        if (!paid && attempt < MAX_ATTEMPTS) {
            channel.basicReject(tag, false);
            return false;
        }
        if (!paid) {
            Broker.publish(channel, "", parked.queue(), card);
        }
        channel.basicAck(tag, false);
        return true;
    }

    /** Reads the rejection count from the x-death header, which has one entry per queue and reason. */
    private static long countRejections(Delivery payment) {
        Map<String, Object> headers = payment.getProperties().getHeaders();
        if (headers != null && headers.get("x-death") instanceof List<?> deaths) {
            for (Object entry : deaths) {
                if (entry instanceof Map<?, ?> death && death.get("reason").toString().equals("rejected")) {
                    return (Long) death.get("count");
                }
            }
        }
        return 0;
    }
}
