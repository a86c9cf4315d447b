package trivium.interop;

import java.util.ArrayList;
import java.util.List;
import org.springframework.amqp.core.BindingBuilder;
import org.springframework.amqp.core.Declarable;
import org.springframework.amqp.core.Declarables;
import org.springframework.amqp.core.DirectExchange;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.rabbit.config.ContainerCustomizer;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;

/** Declares the queues that {@link Commands} sends to and {@link Listeners} consumes. */
@SpringBootApplication
public class Application {
    static final String EXCHANGE = "spring";

    /** Spring's default of five seconds would be most of the time that a restart test takes. */
    private static final long RECOVERY_INTERVAL_MS = 200;

    public static void main(String[] args) {
        System.exit(SpringApplication.exit(SpringApplication.run(Application.class, args)));
    }

    /** Each queue is bound by its own name. */
    @Bean
    Declarables topology() {
        var exchange = new DirectExchange(EXCHANGE);
        var queues = List.of(
                new Queue("manual"),
                new Queue("uppercase"),
                new Queue("stored"),
                new Queue("dead"),
                QueueBuilder.durable("failing")
                        .deadLetterExchange(EXCHANGE)
                        .deadLetterRoutingKey("dead")
                        .build(),
                QueueBuilder.durable("full")
                        .maxLength(0L)
                        .overflow(QueueBuilder.Overflow.rejectPublish)
                        .build());

        var topology = new ArrayList<Declarable>(queues);
        topology.add(exchange);
        queues.forEach(queue -> topology.add(BindingBuilder.bind(queue).to(exchange).withQueueName()));
        return new Declarables(topology);
    }

    @Bean
    ContainerCustomizer<SimpleMessageListenerContainer> quickRecovery() {
        return container -> container.setRecoveryInterval(RECOVERY_INTERVAL_MS);
    }
}
